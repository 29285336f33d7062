"""The code in the manual runs, and prints what the manual shows."""

import pytest

from tests import manual, parts

PAGES = [page for page in (parts.ROOT / "README.md", *sorted(parts.ROOT.glob("docs/*.md"))) if manual.scripts(page)]
END_OF_BLOCK = "(end of block)"


def run_page(page, directory):
    """Yields each block with what it printed. Each script has a process of its own."""
    for name, blocks in manual.scripts(page).items():
        if name == "loaders.py":
            continue  # It needs PyTorch, so `make test-loaders` runs it.
        source = f"\nprint({END_OF_BLOCK!r})\n".join(block.code for block in blocks)
        (directory / name).write_text(source, encoding="utf-8")
        done = parts.python(name, cwd=directory)
        assert "Traceback" not in done.stderr
        yield from zip(blocks, done.stdout.split(f"{END_OF_BLOCK}\n"), strict=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_prints_what_it_shows(page, tmp_path):
    for block, printed in run_page(page, tmp_path):
        assert manual.agrees(block.shown, printed), f"{block.code}\nprints\n\n{printed}\nand not\n\n{block.shown}"


@pytest.mark.parametrize(
    ("shown", "printed", "agrees"),
    [
        ("step 100  loss 0.502", "step 100  loss 0.5049", True),
        ("step 100  loss 0.502", "step 100  loss 0.53", False),
        ("step 100  loss 0.502", "step 101  loss 0.502", False),
        ("step 100  loss 0.502", "step 100  loss nan", False),
        ("rate 0.1", "rate 0.2", False),
        ("rate 1.5e-05", "rate 3.5e-05", False),
        ("9 steps in 1.2 s; input 3%", "9 steps in 14.0 s; input 80%", True),
        ("first\n...", "first\nsecond", True),
        ("first\n...", "", False),
        ("", "a surprise", False),
    ],
)
def test_what_counts_as_the_same_output(shown, printed, agrees):
    assert manual.agrees(shown, printed) == agrees
