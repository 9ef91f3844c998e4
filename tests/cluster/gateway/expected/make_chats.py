"""Write chats.json: the ids that transformers gives the test chats. It needs transformers installed."""

import json
import runpy
from pathlib import Path

from transformers import AutoTokenizer

here = Path(__file__).parent
chats = runpy.run_path(str(here.parents[2] / "support" / "chat_models.py"))["CHATS"]
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
lines = []
for name, (template, messages, tools, keywords) in chats.items():
    encoded = tokenizer.apply_chat_template(
        messages,
        tools=tools,
        chat_template=template,
        add_generation_prompt=True,
        return_dict=True,
        **keywords,
    )
    lines.append(f"{json.dumps(name)}: {json.dumps(encoded['input_ids'], separators=(',', ':'))}")
(here / "chats.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
