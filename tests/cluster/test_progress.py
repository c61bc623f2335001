import io

from tqdm import tqdm

from instep_cluster.process.progress import BarAsLines


def test_a_bar_becomes_a_few_whole_lines_and_other_text_passes():
    target, now = io.StringIO(), 0
    lines = BarAsLines(target, clock=lambda: now)

    print("before", file=lines)
    with tqdm(total=5, file=lines, mininterval=0, miniters=1, bar_format="{n}/{total}") as bar:
        for _ in range(5):
            now += 1
            bar.update()
    print("after", file=lines)

    assert target.getvalue() == "before\n0/5\n2/5\n4/5\n5/5\nafter\n"


def test_a_line_has_the_figures_without_the_drawing():
    target = io.StringIO()
    with tqdm(total=4, initial=1, desc="Loading", file=BarAsLines(target)):
        pass
    assert target.getvalue().startswith("Loading:  25%, 1/4 [")
