"""Finding a model's text side: in Hugging Face's tokenizer files, or inside a GGUF or APR file."""

from typing import Any

from tokenizers import AddedToken, Tokenizer

from shardline.config.errors import SetupError
from shardline.workers.checkpoints.apr import read_apr_header
from shardline.workers.checkpoints.containers import identify
from shardline.workers.checkpoints.files import TEMPLATE_FOLDER, Folder
from shardline.workers.checkpoints.gguf import part_names
from shardline.workers.checkpoints.gguf_header import read_header
from shardline.workers.checkpoints.locate import SHARD_INDEX, Location
from shardline.workers.checkpoints.vocabularies import (
    TextSide,
    apr_text_side,
    gguf_text_side,
    sampling_defaults,
)
from shardline.workers.fields import Fields

_TOKENIZER = "tokenizer.json"
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": f"{TEMPLATE_FOLDER}/tool_use.jinja"}
_NAME_ONE = "name a folder or Hugging Face id that has one with --tokenizer"


def read_text_side(location: Location, overriding: bool) -> TextSide:
    """A folder that is `overriding` gives its tokenizer.json, even if a GGUF file lies beside that."""
    folder, name = location.folder, location.file
    if name and name.endswith(".json") and name not in (SHARD_INDEX, "config.json"):
        return _from_files(folder, name)
    if name == "tokenizer.model" or (overriding and name is None and _TOKENIZER in folder.names):
        return _from_files(folder, _TOKENIZER)
    if name is None:
        try:
            name = location.weights()
        except SetupError:  # a folder with a tokenizer alone
            return _from_files(folder, _TOKENIZER)
    match identify(folder, name):
        case "gguf":
            return gguf_text_side(read_header(folder.open(part_names(name)[0])).metadata)
        case "apr" if side := apr_text_side(read_apr_header(folder.open(name)).metadata):
            return side
        case "flat":
            raise SetupError(f"{location.name}: a flat file has no tokenizer; {_NAME_ONE}")
    return _from_files(folder, _TOKENIZER)


def _from_files(folder: Folder, name: str) -> TextSide:
    if name not in folder.names:
        raise SetupError(f"{folder.label}: {name} is missing; {_NAME_ONE}")
    tokenizer = Tokenizer.from_str(folder.open(name).text())
    settings = folder.fields("tokenizer_config.json")
    legacy, config = folder.fields("special_tokens_map.json"), folder.fields("config.json")
    generation = folder.fields("generation_config.json")
    _add_listed_tokens(tokenizer, settings.section("added_tokens_decoder"))
    bos, eos = (
        _spelling(settings, key) or _spelling(legacy, key) or next(iter(_ids(config, f"{key}_id")), None)
        for key in ("bos_token", "eos_token")
    )
    return TextSide(
        tokenizer,
        _templates(folder, settings),
        bos,
        eos,
        ends=(*_ids(generation, "eos_token_id"), *_ids(config, "eos_token_id")),
        adds_bos=settings.flag("add_bos_token") if "add_bos_token" in settings else None,
        sampling=sampling_defaults(generation),
    )


def _add_listed_tokens(tokenizer: Tokenizer, listed: Fields) -> None:
    """tokenizer_config.json may list added tokens that tokenizer.json lacks. They take the next ids."""
    for key in sorted(listed.values, key=lambda key: (len(key), key)):
        entry = listed.section(key)
        flags = {
            flag: entry.flag(flag) for flag in ("single_word", "lstrip", "rstrip", "normalized", "special")
        }
        tokenizer.add_tokens([AddedToken(entry.text("content"), **flags)])


def _spelling(fields: Fields, key: str) -> str:
    return fields.section(key).text("content") if isinstance(fields.get(key), dict) else fields.text(key, "")


def _ids(fields: Fields, key: str) -> list[Any]:
    return [fields.get(key)] if isinstance(fields.get(key), int) else fields.items(key, int)


def _templates(folder: Folder, settings: Fields) -> dict[str, str]:
    if not isinstance(settings.get("chat_template"), list):
        older = settings.text("chat_template", folder.fields("chat_template.json").text("chat_template", ""))
        found = {"default": older} if older else {}
    else:
        named = [Fields(settings.origin, entry) for entry in settings.items("chat_template", dict)]
        found = {entry.text("name"): entry.text("template") for entry in named}
    for use, name in _TEMPLATE_FILES.items():
        if name in folder.names:
            found[use] = folder.open(name).text().replace("\r\n", "\n")
    return found
