import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from configs.settings import Settings, load_settings

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_the_whole_product_and_nothing_else(tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, source], check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    packages = ("compute", "configs", "engine", "loaders", "server", "training")
    expected = {str(path.relative_to(ROOT)) for package in packages for path in (ROOT / package).rglob("*.py")}
    expected |= {"handler.py", *(str(path.relative_to(ROOT)) for path in ROOT.glob("server/assets/*"))}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_example_settings_load_and_every_setting_is_documented():
    assert all(load_settings(example).memory for example in ROOT.glob("configs/*.toml"))
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in page] == []
