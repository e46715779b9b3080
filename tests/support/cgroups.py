"""Trees of cgroup files, and the quota in cores that each gives. `own` is /proc/self/cgroup."""

_V1 = "5:memory:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n"

CGROUPS = [
    ({}, None),
    ({"own": "0::/\n", "cpu.max": "max 100000\n"}, None),
    ({"own": "0::/\n", "cpu.max": "250000 100000\n"}, 3),
    ({"own": "0::/\n", "cpu.max": "900000 100000\n"}, 9),
    ({"own": "0::/a/b\n", "a/b/cpu.max": "50000 100000\n", "a/cpu.max": "400000 100000\n"}, 1),
    ({"own": "0::/a/b\n", "a/b/cpu.max": "max 100000\n", "a/cpu.max": "400000 100000\n"}, 4),
    ({"own": _V1, "cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ({"own": _V1, "cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
]


def write_cgroups(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
