def repaired_but(stage):
    return (
        "def my_model():\n"
        " from labkit.workloads import capstone as c\n"
        f" return c.Classifier(**c.REPAIRED | dict({stage}))"
    )


WRONG = {
    "capstone-survey": [
        ("def survey():\n return {'most operators': 'attend'}", "above `attend`"),
        ("def survey():\n return {'most operators': 'pool'}", "Not answered yet"),
        ("def survey():\n return {'most arithmetic': len}", "in quotes"),
    ],
    "capstone": [
        (repaired_but("pool=c.pool"), "loops over the batch"),
        (repaired_but("pool=lambda x, n: c.pool(x, n) * 1"), "operators for each sequence"),
        (repaired_but("attend=lambda *a: c.attend(*a) * 1"), "again and again"),
        (repaired_but("embed=lambda *a: c.embed(*a) * 1"), "needs no arithmetic"),
        (repaired_but("position=lambda x: c.position(x) * 1"), "float64 operand"),
        (repaired_but("match=lambda *a: c.match(*a) * 1"), "far larger"),
        (repaired_but("pool=lambda x, lengths: x.mean(1)"), "Padding must not count"),
        (repaired_but("embed=lambda tokens, table: table.detach()[tokens]"), "detached"),
        (repaired_but("match=lambda x, p: None"), "`return`"),
        (repaired_but("match=lambda x, p: x @ p"), "`match`: RuntimeError"),
        (repaired_but("pool=lambda x, lengths: x.mean(2)"), "it should have [5, 24]"),
        ("def my_model():\n return 3", "Return `Classifier"),
    ],
}
