"""How byte-level tokenizers cut text into words. GGUF files give only a name for this."""

_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_TEKKEN = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+",
        f"{_LEAD}{_UPPER}+{_LOWER}*",
        r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
        _SPACES,
    ]
)


def _gpt4(digits: str) -> str:
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
    return "|".join([words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+", _SPACES])


_LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0")
_TEKKEN_NAMES = ("tekken", "pixtral")

# Each name's patterns, applied one after another.
WORD_PATTERNS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("gpt-2", "trillion"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "minerva-7b"), (r"\p{N}", _GPT2)),
    **dict.fromkeys((*_LLAMA3_NAMES, "smaug-bpe"), (_gpt4(r"\p{N}{1,3}"),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez"), (_gpt4(r"\p{N}"),)),
    **dict.fromkeys(_TEKKEN_NAMES, (_TEKKEN,)),
    "deepseek-coder": (
        r"[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        r"\p{N}",
    ),
}
# These take a word that is in the vocabulary as it is, whatever the merges say. They also start with a BOS.
WHOLE_WORDS_FIRST = (*_LLAMA3_NAMES, *_TEKKEN_NAMES)
