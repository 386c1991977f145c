from pathlib import Path

import pytest

from support import clients


@pytest.mark.parametrize("version", clients.HUBS)
def test_huggingface_hub_uploads_lists_downloads_and_deletes(api, version, tmp_path):
    script = Path(clients.__file__).with_name("hub_user.py").read_text()
    assert clients.with_hub(version, api.url, script, f"team/rows-{version}", folder=tmp_path) == "done\n"
