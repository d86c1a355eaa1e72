from pcdet.autoconfig.held_out import held_out_spans


def test_splits_keep_neighbours_together():
    assert held_out_spans([str(n) for n in range(10)]) == [("8", "9")]
    assert held_out_spans([str(n) for n in range(200)]) == [("80", "99"), ("180", "199")]
    assert held_out_spans([f"{drive}/{n}" for drive in "abcdef" for n in range(3)]) == [("e/0", "e/2")]
    assert held_out_spans(["train/1", "train/2", "val/1"]) == [("val/1", "val/1")]
