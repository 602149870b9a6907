import pytest

from bayestrees.data.reading import read_table


@pytest.fixture
def file_factory(tmp_path):
    """A function that writes text or bytes to a file and returns its path."""

    def write_file(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def notes():
    return []


@pytest.fixture
def reader(file_factory, notes):
    """`read_table` for a path or for CSV content. It appends its notes to `notes`."""

    def read_source(source, **options):
        path = file_factory(source) if isinstance(source, str | bytes) else source
        return read_table(path, notify=notes.append, **options)

    return read_source
