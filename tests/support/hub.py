"""A folder that stands in for a repository on the Hugging Face hub."""

import shutil
from fnmatch import fnmatchcase

import huggingface_hub


def publish(folder, monkeypatch, only_revision=None):
    """Serves it under any name, and returns the folder that downloads arrive in."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    cache = folder.with_name(f"{folder.name}-cache")

    def download(model, revision, allow_patterns, local_files_only=False):
        assert revision == only_revision
        for name in names:
            if not local_files_only and any(fnmatchcase(name, pattern) for pattern in allow_patterns):
                (cache / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(folder / name, cache / name)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda model, revision: names)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return cache
