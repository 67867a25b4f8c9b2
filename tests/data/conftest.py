import pytest

from pyromix.data import read_cohort


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes text or bytes to a file and reads it as a cohort."""

    def read_content(content, name="visits.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_cohort(tmp_path / name, **options)

    return read_content
