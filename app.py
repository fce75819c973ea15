from pathlib import Path

from joiner_cdk import synthesize

synthesize(Path(__file__).parent / "clusters")
