import pytest

import jaxpet as jp
from jaxpet.cli import main


@pytest.fixture
def jaxpet(tmp_path, monkeypatch, capsys):
    """Run a command in an empty folder, check its exit status, and return what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert exit.value.code == status, printed.err
        return printed.err if status else printed.out + printed.err

    return run


@pytest.fixture
def quick_maxent(monkeypatch):
    """The results of EM, standing in for maximum entropy, which is slow to compile and tested elsewhere."""
    results = []

    def maxent(model, counts, checkpoint=None):
        results.append(jp.mlem(model, counts, 50))
        return results[-1]

    monkeypatch.setattr(jp.solvers, "maxent", maxent)
    return results


@pytest.fixture
def no_picture(monkeypatch):
    """An empty file in place of the picture, which is slow to draw."""
    monkeypatch.setattr("jaxpet.cli.picture.preview", lambda *_: None)
    monkeypatch.setattr("jaxpet.cli.picture.save", lambda _, path: path.touch())
