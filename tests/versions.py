"""Runs a test on each release of a framework that tools/install_versions has installed."""

import pytest
from helpers import FAKE_DRIVER, ROOT


def on_each(*patterns, **variables):
    """Marks a test that takes `release`, which is a folder. "" stands for the one in the venv."""
    folders = [
        folder
        for pattern in patterns
        for folder in (sorted(ROOT.glob(f".cache/versions/{pattern}")) if pattern else [None])
    ]
    return pytest.mark.parametrize(
        "release",
        [
            pytest.param(
                folder,
                id=folder.name if folder else "venv",
                marks=pytest.mark.isolated(
                    PYTHONPATH=str(folder or ""), **FAKE_DRIVER, **variables
                ),
            )
            for folder in folders
            if not folder or folder.suffix != ".part"
        ],
    )
