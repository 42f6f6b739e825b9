import json

import pytest

from spmd._cli.main import main


@pytest.fixture
def as_json(capsys):
    def run(*argv):
        assert main([*map(str, argv), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run
