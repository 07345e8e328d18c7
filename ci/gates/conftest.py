from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--baselines", type=Path, help="the timed gate's folder, in place of reports/timed")
    parser.addoption("--arch", help="the GPU that the timed gate must find")
    parser.addoption("--record", action="store_true", help="write the timed gate's baseline")
    parser.addoption("--plant", type=float, default=0.0, help="add this share of work, to see the timed gate fail")
