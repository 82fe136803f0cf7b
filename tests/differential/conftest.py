import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))  # last, so that `run` stays the device tests' module
