"""A hook of MkDocs that lets the search find Chinese terms.

The search splits text at spaces, and Chinese has none. So each section is also indexed under every short run of its
characters, which needs no dictionary.
"""

import json
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig

TERM_LENGTHS = range(2, 7)
# A result shows this many characters of its section, and the added terms must stay out of sight.
SUMMARY_LENGTH = 200


def terms(text: str) -> list[str]:
    """The runs of Chinese characters, and the Latin words, which Chinese punctuation would join to their neighbours."""
    runs = [run for length in TERM_LENGTHS for run in re.findall(rf"(?=([\u4e00-\u9fff]{{{length}}}))", text)]
    return runs + re.findall(r"\w+", text, re.ASCII)


def on_post_build(config: MkDocsConfig) -> None:
    file = Path(config.site_dir, "search/search_index.json")
    index = json.loads(file.read_text(encoding="utf-8"))
    for section in index["docs"]:
        if section["location"].startswith("zh/"):
            added = terms(f"{section['title']} {section['text']}")
            section["text"] = " ".join([section["text"].ljust(SUMMARY_LENGTH), *added])
    file.write_text(json.dumps(index, ensure_ascii=False), encoding="utf-8")
