"""How many pods with a security group of their own each instance type can run.

Each such pod takes a branch network interface, behind the node's trunk interface. EC2's API does not give these limits.
The figures are those that AWS publishes for its VPC resource controller, as of August 2026.
"""

from functools import cache

_USUAL = (
    "medium=4 large=9 xlarge=18 2xlarge=38 3xlarge=38 4xlarge=54 6xlarge=54 8xlarge=54 9xlarge=54 12xlarge=54 "
    "16xlarge=107 18xlarge=107 24xlarge=107 32xlarge=107 48xlarge=98 56xlarge=6 64xlarge=98 96xlarge=98 "
    "112xlarge=107 224xlarge=106 metal=107 metal-12xl=106 metal-16xl=107 metal-24xl=107 metal-32xl=107 "
    "metal-48xl=98 metal-96xl=98"
)
# Each row has some families, and those of their sizes that differ from _USUAL. No other family has a trunk interface.
_FAMILIES = (
    ("a1 i7i", "medium=10 8xlarge=84 12xlarge=84 48xlarge=107 metal=54 metal-48xl=107"),
    (
        "c5 c5a c5ad c5d c6g c6gd c6gn c7g c7gd c7gn c8g c8gd g5g i4g i8g im4gn is4gen m5a m5ad m5d m5dn m5n m6g "
        "m6gd m7g m7gd m8g m8gd r5a r5ad r5b r5d r5dn r5n r6g r6gd r7g r7gd r8g r8gd trn1n vt1 x8g",
        "32xlarge=120 48xlarge=107 metal-48xl=107",
    ),
    (
        "c5n c8a c8i c8id gr6f m8a m8i m8id r8a r8i r8id u-3tb1 u7i-12tb u7i-6tb u7i-8tb x8i",
        "8xlarge=82 12xlarge=110 16xlarge=106 24xlarge=106 32xlarge=98 224xlarge=107 metal-24xl=106",
    ),
    (
        "c6a c6i c6id c7a c7i dl2q f2 g6 inf2 m6a m6i m6id m7a m7i p3dn r6a r6i r6id r7a r7i r7iz x2idn",
        "6xlarge=84 8xlarge=84 12xlarge=114 48xlarge=107 metal-48xl=107",
    ),
    (
        "c6in m6idn m6in p5e p5en p6-b200 p6-b300 r6idn r6in",
        "8xlarge=84 12xlarge=114 32xlarge=106 48xlarge=120 metal=106",
    ),
    ("c7g-flex c8g-flex m7g-flex m8g-flex", "medium=1 large=3 xlarge=8 2xlarge=18 4xlarge=34 16xlarge=47"),
    ("c7i-flex m7i-flex", "large=3 xlarge=8 2xlarge=18 4xlarge=34 12xlarge=114"),
    (
        "c8gb c8gn c9g c9gd m8gb m8gn m9g m9gd r8gb r8gn",
        "8xlarge=52 12xlarge=50 16xlarge=106 24xlarge=98 metal-24xl=98",
    ),
    ("c8i-flex m8i-flex r8i-flex", "large=3 xlarge=8 2xlarge=18 4xlarge=34 8xlarge=52 12xlarge=110 16xlarge=106"),
    (
        "c8ib c8in c8ine gr6 m8ib m8idb m8idn m8in m8ine r8ib r8idb r8idn r8in u7in-16tb u7in-24tb u7in-32tb",
        "large=8 8xlarge=84 12xlarge=110 16xlarge=106 24xlarge=106 32xlarge=106",
    ),
    ("d3", "xlarge=42 2xlarge=92 4xlarge=118 8xlarge=119"),
    ("d3en", "xlarge=24 2xlarge=58 4xlarge=118 6xlarge=118 8xlarge=118 12xlarge=119"),
    ("dl1 p4d p4de x2gd", "medium=10 24xlarge=62"),
    ("g4ad", "xlarge=12 2xlarge=12 4xlarge=11 8xlarge=10 16xlarge=6"),
    ("g4dn", "xlarge=39 2xlarge=39 4xlarge=59 8xlarge=58 16xlarge=118"),
    ("g5", "xlarge=4 2xlarge=17 4xlarge=34 8xlarge=84 12xlarge=107 16xlarge=114 48xlarge=115"),
    ("g6e g6f", "large=10 8xlarge=84 12xlarge=112 24xlarge=102 48xlarge=82"),
    ("g7", "8xlarge=82 12xlarge=110 24xlarge=98"),
    ("g7e", "2xlarge=120 4xlarge=120 8xlarge=120 12xlarge=120 24xlarge=120 48xlarge=120"),
    (
        "hpc7g i7ie",
        "large=19 xlarge=27 2xlarge=27 3xlarge=27 4xlarge=118 8xlarge=118 16xlarge=118 48xlarge=107 metal-48xl=107",
    ),
    ("i3", "large=0 xlarge=0 2xlarge=0 4xlarge=0 8xlarge=0 16xlarge=0 metal=120"),
    ("i3en", "large=5 xlarge=12 2xlarge=28"),
    ("i4i", "xlarge=6 2xlarge=26 4xlarge=52 8xlarge=112 12xlarge=112 16xlarge=120 24xlarge=105 32xlarge=120 metal=120"),
    (
        "i8ge",
        "large=19 xlarge=27 2xlarge=27 3xlarge=25 6xlarge=52 12xlarge=50 18xlarge=106 24xlarge=106 metal-24xl=106",
    ),
    ("inf1", "xlarge=38 24xlarge=111"),
    ("m5 r5", "metal=120"),
    ("m5zn x2iezn", "large=13 xlarge=29 2xlarge=62 3xlarge=92 4xlarge=114 6xlarge=114 8xlarge=114 12xlarge=107"),
    (
        "m8azn p5 trn1 x8aedz",
        "medium=3 large=8 2xlarge=17 3xlarge=34 4xlarge=58 12xlarge=106 24xlarge=106 32xlarge=82 48xlarge=120 "
        "metal-24xl=106",
    ),
    ("x2iedn", "xlarge=11 2xlarge=27 8xlarge=114"),
    ("z1d", "large=13 xlarge=28 2xlarge=58 3xlarge=54 12xlarge=107"),
)


def branch_interfaces(instance_type: str) -> int:
    """Returns how much vpc.amazonaws.com/pod-eni a node of this type advertises. It is 0 for an unknown family."""
    family, _, size = instance_type.partition(".")
    return _limits_by_family().get(family, {}).get(size, 0)


@cache
def _limits_by_family() -> dict[str, dict[str, int]]:
    by_family: dict[str, dict[str, int]] = {}
    for families, exceptions in _FAMILIES:
        pairs = (entry.split("=") for entry in f"{_USUAL} {exceptions}".split())
        limits = {size: int(count) for size, count in pairs}
        by_family |= dict.fromkeys(families.split(), limits)
    return by_family
