from hypothesis import given
from hypothesis import strategies as st

from pcdet.autoconfig.held_out import held_out_spans


def test_splits_keep_neighbours_together():
    assert held_out_spans([str(n) for n in range(10)]) == [("8", "9")]
    assert held_out_spans([str(n) for n in range(200)]) == [("80", "99"), ("180", "199")]
    assert held_out_spans([f"{drive}/{n}" for drive in "abcdef" for n in range(3)]) == [("e/0", "e/2")]
    assert held_out_spans(["train/1", "train/2", "val/1"]) == [("val/1", "val/1")]


@given(st.lists(st.sets(st.sampled_from("abc"), max_size=1), min_size=1, max_size=30), st.randoms())
def test_each_class_is_on_both_sides_where_it_can_be(rare_classes, random):
    rare_classes.insert(random.randint(0, len(rare_classes)), set())
    classes = [names | {"common"} for names in rare_classes]
    spans = held_out_spans([str(n) for n in range(len(classes))], classes)
    held_out = {n for first, last in spans for n in range(int(first), int(last) + 1)}
    assert 0 < len(held_out) < len(classes)
    for name in set().union(*rare_classes):
        frames = {n for n, names in enumerate(classes) if name in names}
        assert frames - held_out
        assert frames & held_out or len(frames) == 1
