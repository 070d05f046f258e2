from rl_lightning.core.trees import map_leaves


def test_the_nesting_is_kept_and_a_list_is_one_leaf():
    assert map_leaves(str, {"a": (1, {"b": [2, 3]})}) == {"a": ("1", {"b": "[2, 3]"})}


def test_lists_can_be_entered_too():
    assert map_leaves(str, [1, (2, [3])], in_lists=True) == ["1", ("2", ["3"])]
