"""How much work one vCPU does on each of EC2's processors, with a vCPU of c7i as 1.

Each figure is the median, over a processor's instance families, of CoreMark's score for each vCPU. The scores are from
the runs that Vantage publishes in vantage-sh/ec2instances.info (MIT licence), at commit 4ef36cd.

Lowering a figure would drift nodes of the pools that set minCpuSpeed, and an upgrade must drift no node.
"""

import re
from functools import cache
from typing import NamedTuple

UNKNOWN_SPEED = 0.6  # about that of the oldest processors in common use


class Processor(NamedTuple):
    """A processor as EC2 runs it, and the instance families that have it. Variants such as m6id are left out."""

    name: str
    speed: float
    families: str  # separated by spaces


PROCESSORS = (
    Processor("AWS Graviton2", 0.84, "c6g m6g r6g t4g x2gd i4g im4gn is4gen g5g"),
    Processor("AWS Graviton3", 1.10, "c7g m7g r7g hpc7g"),
    Processor("AWS Graviton4", 1.30, "c8g m8g r8g x8g i8g"),
    Processor("AWS Graviton5", 1.55, "c9g m9g"),
    Processor("AMD Naples", 0.56, "m5a r5a t3a"),
    Processor("AMD Rome", 0.80, "c5a g5"),
    Processor("AMD Milan", 0.90, "c6a m6a r6a g6 gr6 f2 inf2 p5"),
    Processor("AMD Genoa", 1.41, "c7a m7a r7a"),
    Processor("AMD Turin", 1.98, "c8a m8a r8a"),
    Processor("Intel, before Ivy Bridge", 0.53, "c1 m1 m2 t1"),
    Processor("Intel Ivy Bridge to Broadwell", 0.63, "c3 m3 r3 m4 r4 d2 i2 i3"),
    Processor("Intel Haswell and Broadwell, faster models", 0.74, "c4 h1 x1"),
    Processor("Intel Haswell, a core for each vCPU", 0.89, "t2"),
    Processor("Intel Skylake and Cascade Lake", 0.62, "m5 r5 t3 d3 i3en g4dn vt1"),
    Processor("Intel Skylake and Cascade Lake, faster models", 0.71, "c5 inf1 p4d"),
    Processor("Intel Skylake at 4 GHz", 0.79, "z1d"),
    Processor("Intel Cascade Lake at 4.5 GHz", 0.88, "m5zn x2iezn"),
    Processor("Intel Ice Lake", 0.74, "c6i m6i r6i i4i x2i trn1"),
    Processor("Intel Sapphire Rapids, flex", 0.90, "c7i-flex m7i-flex"),
    Processor("Intel Sapphire and Emerald Rapids", 1.00, "c7i m7i r7i i7i g7e p5en p6"),
    Processor("Intel Granite Rapids", 1.03, "c8i m8i r8i x8i"),
    Processor("Intel Granite Rapids, a core for each vCPU", 1.44, "g7"),
)

_SPEED_BY_FAMILY = {family: processor.speed for processor in PROCESSORS for family in processor.families.split()}
# The groups are a family's category, generation and options, such as "m", "6" and "idn" of m6idn.
_FAMILY = re.compile(r"([a-z]+)([0-9]+)(.*)")
_MAKER_LETTERS = ("a", "g", "i")  # the first option, for AMD, Graviton and Intel


@cache
def cpu_speed(instance_type: str) -> float:
    """Returns the speed of one vCPU of an instance type.

    A family that is not listed counts as the one that it is a variant of, so m6idn as m6i. Failing that, it counts as
    the newest m family of the same maker that is no newer, so i9g and m10g as m9g. Any other has UNKNOWN_SPEED.
    """
    match = _FAMILY.fullmatch(instance_type.partition(".")[0])
    if not match:
        return UNKNOWN_SPEED
    category, generation, options = match.groups()
    relatives = [category + generation + options[:length] for length in range(len(options), -1, -1)]
    if options.startswith(_MAKER_LETTERS):
        relatives += [f"m{earlier}{options[0]}" for earlier in range(int(generation), 0, -1)]
    return next((_SPEED_BY_FAMILY[family] for family in relatives if family in _SPEED_BY_FAMILY), UNKNOWN_SPEED)
