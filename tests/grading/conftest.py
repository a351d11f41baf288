import io
import warnings
import zipfile

import pytest


def _zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


@pytest.fixture
def zipped():
    """The bytes of a zip of {name or ZipInfo: contents}."""
    return _zipped


@pytest.fixture
def lay_out(tmp_path):
    """Write {path: contents} as a folder, or as a zip if `name` ends in .zip."""

    def write(files, name="class"):
        root = tmp_path / name
        if name.endswith(".zip"):
            root.write_bytes(_zipped(files))
            return root
        root.mkdir(exist_ok=True)
        for path, data in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(data.encode() if isinstance(data, str) else data)
        return root

    return write
