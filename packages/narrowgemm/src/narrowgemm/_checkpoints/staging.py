"""Building a file or folder out of sight, so that it appears whole, and never in the place of something else."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX, _SUFFIX = ".narrowgemm-", ".partial"


def _sweep(folder: Path) -> None:
    """Removes what killed runs left. A live run holds its lock from before it makes its `result`."""
    for work in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
        if not work.is_symlink() and (work / "result").is_dir():
            with suppress(OSError), FileLock(work / "lock", timeout=0):  # `Timeout` is an OSError
                shutil.rmtree(work)


def _taken(destination: Path) -> FileExistsError:
    return FileExistsError(f"{str(destination)!r} already exists; name a new file or folder, or an empty folder")


def _move_in(entries: list[Path], folder: Path) -> None:
    """All or none. Creating each name first claims it, which a rename alone would not."""
    claimed: list[Path] = []
    try:
        for entry in entries:
            target = folder / entry.name
            try:
                target.mkdir() if entry.is_dir() else target.touch(exist_ok=False)
            except FileExistsError:
                raise _taken(target) from None
            claimed.append(target)
            entry.replace(target)
    except BaseException:
        for target in claimed:
            shutil.rmtree(target) if target.is_dir() else target.unlink()
        raise


def _publish_folder(result: Path, destination: Path) -> None:
    """An empty folder that is already there is filled, so that it keeps its owner and its permissions."""
    if not destination.exists():
        result.rename(destination)  # fails if anything but an empty folder is there
    elif destination.is_dir() and all(entry.samefile(result.parent) for entry in destination.iterdir()):
        _move_in(sorted(result.iterdir(), key=lambda entry: entry.name == "config.json"), destination)
    else:
        raise _taken(destination)


@contextmanager
def staged(destination: Path, is_file: bool) -> Iterator[Path]:
    """A folder to fill. If the block ends well it becomes `destination`, or its one file does."""
    home = destination if destination.is_dir() and not is_file else destination.parent
    if not home.is_dir():
        raise FileNotFoundError(f"the folder {str(home)!r} does not exist")
    _sweep(home)
    if (destination.exists() or destination.is_symlink()) and (home != destination or any(destination.iterdir())):
        raise _taken(destination)
    with tempfile.TemporaryDirectory(_SUFFIX, _PREFIX, home) as work, FileLock(Path(work, "lock")):
        result = Path(work, "result")
        result.mkdir()
        yield result
        if is_file:
            _move_in([result / destination.name], home)
        else:
            _publish_folder(result, destination)
