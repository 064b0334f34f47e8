"""The text of the built-in language models, as arrays of tokens."""

import codecs
import contextlib
import functools
import io
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data import topics

import numpy as np
import sentencepiece

#: A line break, and the printable characters of ASCII.
CHARACTERS = 96
#: Text is shuffled in passages of this many characters, so one long file serves as well as many.
_PASSAGE = 20_000
_PASSAGES_FOR_THE_TOKENIZER = 300


@functools.cache
def characters() -> tuple[np.ndarray, np.ndarray]:
    """Python's language reference for training, and every tenth paragraph of it for validation."""
    # Topics quote each other, and a paragraph that was trained on must not be validated on.
    paragraphs = dict.fromkeys(
        " ".join(paragraph.split())
        for _, text in sorted(topics.topics.items())
        for paragraph in text.split("\n\n")
    )

    def encoded(is_held_out: bool) -> np.ndarray:
        chosen = (each for i, each in enumerate(paragraphs) if (i % 10 == 0) == is_held_out)
        codes = np.frombuffer("\n".join(chosen).encode("ascii", "replace"), np.uint8)
        return np.maximum(codes.astype("int32") - 31, 0)

    return encoded(False), encoded(True)


def subwords(folder: str | Path | None, count: int, vocabulary: int) -> np.ndarray:
    """`count` tokens of the folder's text, or else of the installed Python source."""
    passages, length = dict[str, None](), 0
    for passage in _passages(folder):
        if passage.strip() and passage not in passages:
            passages[passage], length = None, length + len(passage)
        if length > 6 * count:  # Few texts have more characters for each token.
            break
    texts = list(passages)
    np.random.default_rng(0).shuffle(texts)
    parts = [np.zeros(0, "int32")]
    tokenizer = _tokenizer(texts[:_PASSAGES_FOR_THE_TOKENIZER], vocabulary) if texts else None
    while tokenizer and texts and sum(map(len, parts)) < count:
        batch, texts = texts[:256], texts[256:]
        parts += [np.array(ids, "int32") for ids in tokenizer.encode(batch)]
    if len(tokens := np.concatenate(parts)) < count:
        raise ValueError(
            f"{folder or 'The installed Python source'} has {len(tokens):,} tokens, but "
            f"{count:,} are needed to see none twice. Give a `folder` with more text, or fewer "
            "`steps`."
        )
    return tokens[:count]


def _tokenizer(texts: list[str], vocabulary: int) -> sentencepiece.SentencePieceProcessor:
    """Byte-pair encoding that keeps every character, white space included."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts for line in text.split("\n")),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=vocabulary,
        hard_vocab_limit=False,
        max_sentence_length=4 * _PASSAGE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def _passages(folder: str | Path | None) -> Iterator[str]:
    if folder is None:
        roots = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
        files = sorted({file for root in roots for file in root.rglob("*.py")})
    elif (root := Path(folder).expanduser()).is_dir():
        files = sorted(
            f for f in root.rglob("*") if "/." not in f"/{f.relative_to(root).as_posix()}"
        )
    else:
        raise ValueError(f"There is no folder '{folder}'.")
    for number in np.random.default_rng(0).permutation(len(files)):
        text = _text_of(files[number]) if files[number].is_file() else ""
        # A few generated source files are so long that they would be most of the text.
        length = len(text) if folder else min(len(text), 2 * _PASSAGE)
        yield from (text[start : start + _PASSAGE] for start in range(0, length, _PASSAGE))


def _text_of(file: Path) -> str:
    """Empty for a file that is no text."""
    content = file.read_bytes()
    is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = ""
    for encoding in ["utf-16"] if is_utf_16 else ["utf-8-sig", "cp1252"]:
        with contextlib.suppress(UnicodeDecodeError):
            text = text or content.decode(encoding)
    return "" if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")
