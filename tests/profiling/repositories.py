"""Small git repositories for tests of --ref."""

import subprocess


def git(folder, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    options = ("-c", "commit.gpgsign=false", "-c", "protocol.file.allow=always")
    command = ["git", "-C", folder, *identity, *options, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, files):
    """Commits `files`, a mapping from path to text, and returns the commit."""
    if not (folder / ".git").exists():
        folder.mkdir(exist_ok=True)
        git(folder, "init", "--initial-branch=main")
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    git(folder, "add", "--all")
    git(folder, "commit", "--allow-empty", "--message=change")
    return git(folder, "rev-parse", "HEAD")
