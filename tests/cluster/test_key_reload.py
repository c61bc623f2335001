"""Key files that change under a real server."""

import pytest

from tests.support.server import eventually, serve

pytestmark = pytest.mark.cluster


def test_a_server_follows_its_key_file_and_outlasts_a_broken_one(dense_model, tmp_path):
    (file := tmp_path / "keys").write_text("old name=team\n")
    with serve(dense_model, "--api-key-file", file) as server:

        def status(key):
            body, headers = {"prompt": [5, 6], "max_tokens": 2}, {"x-api-key": key}
            return server.http.post("/v1/completions", json=body, headers=headers).status_code

        file.write_text("")
        eventually(lambda: "The keys stay as they were" in server.stderr())
        assert [status(key) for key in ("old", "")] == [200, 401]

        file.write_text("new name=team requests_per_minute=1\n")
        eventually(lambda: status("new") == 200, pause=0.2)
        assert [status(key) for key in ("old", "new")] == [401, 429]
