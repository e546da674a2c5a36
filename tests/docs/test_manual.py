import runpy
from pathlib import Path

import kbench

ROOT = Path(__file__).resolve().parents[2]


def test_the_api_reference_is_fresh():
    page = runpy.run_path(str(ROOT / "scripts/api_reference.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == page, "Run python scripts/api_reference.py"
    assert all(f"### `{name}`" in page for name in kbench.__all__ if name != "__version__")
