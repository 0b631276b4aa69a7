from sublet.cli.leases.graph import rows


def drawn(**needs):
    nodes = [
        {"name": name, "type": "script", "needs": list(each), "role": "member", "action": None}
        for name, each in needs.items()
    ]
    return [
        row[0]
        for row in rows({"stack": {"graph": nodes}, "steps": {name: {"state": "up"} for name in needs}})
    ]


def test_each_step_is_joined_to_those_that_it_needs():
    assert drawn(a="", b="a", c="a", d="bc") == [
        "●   a",
        "├─● b",
        "● │ c",
        "●─╯ d",
    ]


def test_a_graph_too_wide_to_draw_names_the_needs():
    many = dict.fromkeys("abcdefghij", "")

    assert drawn(**many, z="abcdefghij")[-1] == "z < a, b, c, d, e, f, g, h, i, j"
