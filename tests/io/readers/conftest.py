import pytest


@pytest.fixture
def table_writer(tmp_path):
    def write_table(text, name="table.txt"):
        """Write `text` to `name` in the temporary directory, with a tab for each bar."""
        (tmp_path / name).write_text(text.replace("|", "\t"))
        return tmp_path / name

    return write_table
