import json

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from model_cases import EXPECTED, TEXTS, WORD_PATTERNS, write_vocabulary
from model_files import tokenizer_keys, write_apr, write_flat, write_gguf, write_raw_gguf
from tiny_models import CHAT_TEMPLATE, CONFIG, random_tensors, write_model, write_tokenizer

from shardline.config.engine import ModelSource
from shardline.config.errors import SetupError
from shardline.workers.tokenizer import load_tokenizer

LLAMA_CPP_IDS = json.loads((EXPECTED / "llama_cpp_ids.json").read_text())
SMOLLM_IDS = json.loads((EXPECTED / "transformers_ids.json").read_text())["smollm"]


def load(model, tokenizer=None):
    return load_tokenizer(ModelSource(str(model), tokenizer and str(tokenizer)))


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def write_llama2_style(folder, legacy):
    """A SentencePiece tokenizer.json in either of the two ways that transformers has saved them."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "h", "i", "hi", "▁hi"]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": legacy, "special": True}
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    spaces = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    steps = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    steps += [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    edit(
        folder / "tokenizer.json",
        version="1.0",
        added_tokens=[{"id": index, "content": tokens[index], **flags} for index in range(3)],
        normalizer={"type": "Sequence", "normalizers": spaces} if legacy else None,
        pre_tokenizer=None if legacy else metaspace,
        post_processor={
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        decoder={"type": "Sequence", "decoders": steps},
        model={
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": ["h i", "▁ hi"],
            "unk_token": "<unk>",
            "byte_fallback": True,
        },
    )
    edit(folder / "tokenizer_config.json", bos_token={"content": "<s>"}, eos_token="</s>")
    return folder


@pytest.fixture(scope="module", params=["legacy", "metaspace", "sentencepiece", "llama-bpe"])
def with_bos(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param in ("legacy", "metaspace"):
        return load(write_llama2_style(folder, request.param == "legacy"))
    return load(write_vocabulary(folder / "vocabulary.gguf", request.param))


def test_smollm_gives_the_ids_that_transformers_gives(smollm):
    text = load(smollm)
    assert [text.encode(sample) for sample in TEXTS] == SMOLLM_IDS
    assert [text.decode(ids, control=True) for ids in SMOLLM_IDS] == TEXTS
    assert (text.eos_token, text.end_ids, text.adds_bos) == ("<|im_end|>", (2,), False)


def test_smollm_vocabulary_in_an_apr_file_gives_the_same_ids(smollm, tmp_path):
    with open(hf_hub_download(smollm, "tokenizer.json", local_files_only=True), encoding="utf-8") as file:
        bpe = json.load(file)["model"]
    keys = {
        "tokenizer.vocabulary": sorted(bpe["vocab"], key=bpe["vocab"].get),
        "tokenizer.merges": bpe["merges"],
    }
    text = load(write_apr(tmp_path / "model.apr", CONFIG, {}, **keys))
    assert [text.encode(sample) for sample in TEXTS] == SMOLLM_IDS
    assert (text.control_ids, text.eos_token) == (set(range(17)), "<|im_end|>")


@pytest.mark.parametrize("kind", [*WORD_PATTERNS, "sentencepiece"])
def test_gguf_gives_the_ids_that_llama_cpp_gives(tmp_path, kind):
    text = load(write_vocabulary(tmp_path / "vocabulary.gguf", kind))
    assert [text.encode(sample) for sample in TEXTS] == LLAMA_CPP_IDS[kind]
    assert [text.encode(TEXTS[-1], control=False)] == LLAMA_CPP_IDS[f"{kind} as text"]
    assert [text.decode(ids) for ids in LLAMA_CPP_IDS[kind][:-1]] == TEXTS[:-1]
    assert text.end_ids == (2, 3)


def test_placeholder_scores_give_way_to_the_order_of_the_ids(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁▁", "ab", "▁b", "bc", "▁a", *"▁abc"]
    keys = {"model": "llama", "tokens": tokens, "scores": [-1000.0] * len(tokens), "add_space_prefix": False}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    text = load(write_raw_gguf(tmp_path / "model.gguf", "llama", keys))
    assert [tokens[index] for index in text.encode(" abc  b", bos=False)] == ["▁", "ab", "c", "▁", "▁b"]


def test_there_is_exactly_one_bos(with_bos):
    assert with_bos.encode("hi")[0] == with_bos.encode("<s>hi")[0] == 1
    assert with_bos.encode("<s>hi").count(1) == 1
    assert 1 not in with_bos.encode("hi", bos=False)


@given(st.lists(st.sampled_from(["</s>", "<s>", "<", "/s>", "hi", " ", "é", "\n"])).map("".join))
def test_shielded_text_stays_text_inside_a_template(with_bos, said):
    ids = with_bos.encode(f"<s>hi {with_bos.shield(said)}\n</s>")
    assert ids[0] == 1
    assert not with_bos.control_ids & set(ids[1:-1])
    assert f"hi {said}\n" in with_bos.decode(ids)


@pytest.mark.parametrize("more", ["hi", " hi", "\nhi", "é"])
def test_text_that_continues_gains_no_space(with_bos, more):
    assert with_bos.decode(with_bos.encode("hi") + with_bos.encode(more, continues=True)) == "hi" + more


def test_every_end_id_and_the_sampling_defaults_are_read(tmp_path):
    write_model(tmp_path)
    edit(tmp_path / "generation_config.json", eos_token_id=[0, 2, 9999], temperature=0.6, top_k=20, top_p=7)
    text = load(tmp_path)
    assert (text.end_ids, text.sampling_defaults) == ((2, 0), {"temperature": 0.6, "top_k": 20})


def test_added_tokens_that_only_the_settings_list_are_added(tmp_path):
    write_tokenizer(tmp_path)
    listed = {"268": {"content": "<|tool|>"}, "267": {"content": "<think>"}}
    edit(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed)
    text = load(tmp_path)
    assert text.encode("<think><|tool|>") == [267, 268]
    assert text.decode([267, 268]) == "<think>"


def test_templates_come_from_the_settings_or_from_their_own_file(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    write_tokenizer(tmp_path, chat_template=named)
    assert (load(tmp_path).chat_template, load(tmp_path).tool_template) == ("plain", "tools")
    (tmp_path / "chat_template.jinja").write_bytes("é\r\nown".encode("utf-8-sig"))
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("own tools")
    assert (load(tmp_path).chat_template, load(tmp_path).tool_template) == ("é\nown", "own tools")


@pytest.mark.parametrize("write", [write_gguf, write_apr])
def test_a_single_file_has_its_own_text_side_unless_overridden(tmp_path, write):
    model = write(tmp_path / "model.bin", CONFIG, random_tensors(CONFIG))
    text = load(model)
    assert text.encode("hello<|im_end|>") == [260, 266, 2]
    assert (text.chat_template, text.end_ids) == (CHAT_TEMPLATE, (2, 0))
    write_tokenizer(tmp_path / "other", chat_template="other")
    write_gguf(tmp_path / "other" / "beside.gguf", CONFIG, random_tensors(CONFIG))
    for override in ("other", "other/tokenizer.json"):
        assert load(model, tmp_path / override).chat_template == "other"


def test_a_flat_file_needs_a_tokenizer_named(tmp_path):
    config = CONFIG | {"head_dim": 32}
    model = write_flat(tmp_path / "model.bin", config, random_tensors(config))
    with pytest.raises(SetupError, match=r"flat file has no tokenizer.*--tokenizer"):
        load(model)
    write_tokenizer(tmp_path / "text")
    assert load(model, tmp_path / "text").end_ids == (2,)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel' is not one that is known.*--tokenizer"),
        ({"model": "bert"}, "'bert'.* is not supported"),
        ({"merges": ["no such"]}, "the tokenizer is invalid"),
        ({"merges": ["alone"]}, "must hold pairs"),
        ({"token_type": [1]}, "1 items for 267 tokens"),
    ],
)
def test_a_gguf_tokenizer_that_cannot_be_rebuilt_is_refused(tmp_path, changes, message):
    keys = tokenizer_keys() | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    with pytest.raises(SetupError, match=f"model.gguf: .*{message}"):
        load(write_raw_gguf(tmp_path / "model.gguf", "llama", keys))


@pytest.mark.parametrize("content", ["", "{", "{}", "version https://git-lfs.github.com/spec/v1\n"])
def test_a_damaged_tokenizer_file_is_refused(tmp_path, content):
    (write_model(tmp_path) / "tokenizer.json").write_text(content)
    with pytest.raises(SetupError, match="tokenizer"):
        load(tmp_path)
