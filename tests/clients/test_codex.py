"""Codex edits a file at a scripted model's word, with a home of its own and no other server."""

import os
import subprocess

from codex_cli_bin import bundled_codex_path

from tests.support.answers import call, thought

CONFIG = """
model = "{model}"
model_provider = "instep"
check_for_update_on_startup = false
cli_auth_credentials_store = "file"
mcp_oauth_credentials_store = "file"
allow_login_shell = false

[model_providers.instep]
name = "instep"
base_url = "{url}/v1"
request_max_retries = 0
stream_max_retries = 0

[analytics]
enabled = false

[feedback]
enabled = false

[otel]
exporter = "none"
metrics_exporter = "none"
trace_exporter = "none"

# These would call other servers, or leave a process behind.
[features]
api_key_model_discovery = false
apps = false
daemon_auto_start = false
daemon_updates = false
in_app_updates = false
plugins = false
remote_plugin = false
shell_snapshot = false
tool_suggest = false
unbounded_connection_retries = false
"""


def test_codex_edits_a_file(scripted, tmp_path):
    home, work = tmp_path / "home", tmp_path / "work"
    home.mkdir()
    work.mkdir()
    (home / "config.toml").write_text(CONFIG.format(model=scripted.model, url=scripted.url))
    (work / "note.txt").write_text("Helo\n")
    edit = thought("One letter is missing.")
    edit += call("exec_command", cmd="sed -i s/Helo/Hello/ note.txt && cat note.txt")
    scripted.say(edit, "I mended the typo.")

    flags = ["--skip-git-repo-check", "--ephemeral", "--sandbox", "workspace-write"]
    done = subprocess.run(
        [bundled_codex_path(), "exec", *flags, "Mend the typo in note.txt."],
        cwd=work,
        env={"PATH": os.defpath, "HOME": str(home), "CODEX_HOME": str(home)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )

    assert (done.returncode, done.stdout.strip()) == (0, "I mended the typo."), done.stderr
    assert (work / "note.txt").read_text() == "Hello\n"
    first, second = scripted.prompts
    assert second.startswith(first + edit)
    assert "Hello" in second.removeprefix(first + edit)
