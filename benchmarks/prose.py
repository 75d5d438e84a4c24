"""Real English for the text models: the Python language reference, which ships with Python."""

import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np


def sentences() -> list[str]:
    return _sentences_in(" ".join(topics.values()))[:1024]


def library_sentences() -> list[str]:
    """Others, from the docstrings of the standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return _sentences_in(" ".join(file.read_text(encoding="utf-8") for file in files))[:2048]


def _sentences_in(text: str) -> list[str]:
    """Shuffled, and each only once."""
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;'()-]{15,400}\.", " ".join(text.split()))))
    return [found[index] for index in np.random.default_rng(0).permutation(len(found))]


def paragraphs() -> list[str]:
    """Without the code and the tables."""
    found = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    prose = [each for each in found if re.fullmatch(r"[A-Z].{150,900}\.", each)]
    return sorted(each for each in prose if not re.search(r">>>|[|=*-]{2}", each))
