import re

import pytest


@pytest.fixture(scope="session")
def edit_header():
    """Set keys of a header that jaxpet wrote. A value of None removes the line."""

    def edit(path, changes):
        lines = path.read_text(encoding="utf-8").splitlines()
        for key, value in changes.items():
            lines = [line for line in lines if not re.match(rf"!?{re.escape(key)} :=", line)]
            if value is not None:
                lines.insert(-1, f"{key} := {value}")
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return path

    return edit
