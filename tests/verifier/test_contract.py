"""The grading contract of docs/reference/grading.md, on hard cases and on public data."""

import json
import re
import tarfile
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.data.golds import final_answer, gold_fault
from reasoning_grpo.records import Verdict
from reasoning_grpo.verifier.grading import Verifier
from tests.miniature import read_rows

# gold | boxed answer
RIGHT = r"""
\dfrac{9}{7} | \dfrac{9}{7}
1,250 | 1250
1250 | 1{,}250
10,\!080 | 10080
007 | 7
1/2 | \frac12
-\frac{1}{2} | \frac{-1}{2}
\frac{1}{6} | 0.1\overline{6}
2.5 | 2 1/2
2.5 | 2½
-3.5 | -3\frac{1}{2}
0.001 | 1e-3
0.00045 | 4.5 \cdot 10^{-4}
-5 | -\$5
18 | $18
18 | \text{\$}18
18 | \pounds 18
35 | 35\text{\%}
\begin{pmatrix}1\\2\end{pmatrix} | \left[\begin{array}{c}1\\2\end{array}\right]
18 | 18 \text{ dollars}
\$18 | 18\ \text{dollars}
18 | \textbf{18}
18 | 18.
18 | 18 eggs
18 | \text{18 eggs}
12 | 12cm
12 | 12\,\mathrm{m}
60 | 60 \text{ km/h}
60 | 60 \text{ miles per hour}
3 | 3 \text{ times}
15\mbox{ cm}^2 | 15 \text{ square centimeters}
90^\circ | 90 \text{ degrees}
90^\circ | 90^{\circ}
20 | 20^\circ\text{C}
35\% | 35
35 | 35\%
35\% | 35 \text{ percent}
7 | 3+4
6 | 2(3)
3 | \log_2(8)
\sin^2 x | \sin^2(x)
x^3+x^2 | x^2(x+1)
2\sqrt[3]{2} | \sqrt[3]{16}
\frac{x+1}{2} | \frac{1}{2}(x+1)
1024 | 2^{10}
120 | 5!
10 | \binom{5}{2}
3 | \log_2 8
2\sqrt{2} | \sqrt8
2\sqrt{3} | 2√3
12\pi | 12\pi \text{ cm}^2
\frac{\sqrt{3}}{2} | 0.5\sqrt{3}
\frac{x}{2} | 0.5x
\frac{x}{2}+0.1 | 0.5x + \frac{1}{10}
2(x+1) | 2x+2
2ab | 2ba
-i | \frac{1}{i}
6-5i | -5i+6
e^2 | \mathrm{e}^{2}
1 | \sin^2 x + \cos^2 x
\cot x | \frac{\cos x}{\sin x}
\infty | +\infty
x=5 | 5
12 | x = 3 \cdot 4 = 12
60 | \angle ABC = 60^\circ
y=2x+1 | 2x+1
y=2x+1 | 2x-y+1=0
5x-7y+4=0 | -10x+14y=8
x^2+1 | f(x)=1+x^2
1,-2 | -2, 1
1,-2 | x=1 \text{ or } x=-2
1,-2 | \{1,-2\}
1,-2 | 1 \text{ and } -2
\{1,2\} | x \in \{2,1\}
1\pm\sqrt{19} | 1-\sqrt{19}, 1+\sqrt{19}
x=1,y=2 | y=2, x=1
(1,2) | P=(1,2)
(1,2) | (x,y)=(1,2)
(1,2),(3,4) | (3,4),(1,2)
x \in [-2,7] | [-2,7]
[-2,7) | -2 \le x < 7
x>3 | (3,\infty)
x \geq 3 | 3 \leq x
(-\infty,1)\cup(2,\infty) | x<1 \text{ or } x>2
(-\infty,\infty) | \mathbb{R}
x+y<1 | 1>y+x
4210_{5} | 4210_5
\text{(C)} | C
\text{Evelyn} | evelyn
\text{no solution} | \text{No solution}
4:30 \text{ p.m.} | 4:30\text{ PM}
2:3 | 2 : 3
\frac{dy}{dx}=2x | \dfrac{dy}{dx} = x+x
y'=2x | y^{\prime}=2x
\gamma^2-1 | (\gamma-1)(\gamma+1)
E_1+E_2 | E_{2}+E_{1}
2I | I+I
\frac{\theta}{2} | \frac\theta2
0.001 | 1/1,000
3.5 (km) | 3.5
x=\sqrt2 | \sqrt2=x
2\pi | \pi(2)
x(x+1) | x^2+x
e^{i\pi} | -1
\cos 60^\circ | 0.5
|x|+1 | 1+|x|
\lfloor x \rfloor + 1 | 1+\lfloor x \rfloor
\ln 4 | 2\ln 2
a_n+1 | 1+a_{n}
\int_0^1 f(x)\,dx | \int_0^1 f(x) dx
\frac{1}{0.5} | \frac{1}{0.5}
1/0.\overline{3} | 1/0.\overline{3}
$1$ or $2$ | 2, 1
2.5 | 2{1\over2}
10 | {5 \choose 2}
\frac{1}{6} | {{1\over 2} \over 3}
\frac{\sqrt2}{2} | \sqrt{1\over2}
3 | ∛27
0.001 | 10⁻³
a_{12}+1 | 1+a₁₂
2.2 | 2⅕
\phi+1 | 1+φ
2x | 2𝑥
20 | 20℃
35 | ３５％
\mathbb{Z} | ℤ
x \to 0 | x → 0
A \cap B | A∩B
(-\infty,\infty) | \mathbb R
12 | 12\,\mathsf{m}
60 | 60\ \mathrm{km}/\mathrm{h}
5 | 5 {\rm cm}
17 | {\bf 17}
17 | \textcolor{red}{17}
2x+3 | \mathbf{3}+\mathit{2x}
4 | \Delta = 4
4 | S_{\triangle ABC}=4
v_{\max}=3 | v_\text{max}=1+2
x_1=3 | x_{1}=1+2
\omega>3 | (3,\infty)
x^{n+1} | x x^(n)
2 | 8 ^ (1/3)
"""
WRONG = r"""
\frac{1}{3} | 0.333333333333333
0.67 | \frac{2}{3}
\pi | 3.14159265358979323846
\sqrt{2} | 1.4142135623730951
\sqrt{2} | \sqrt{2}+10^{-40}
x | 1.0000000001x
(0,1) | (0.0000001,1)
\frac{1}{2^{99}} | \frac{1}{2^{100}}
0 | e^{-100}
0.35 | 35\%
35\% | 0.35
500 | 0,500
12 | 1,2
12 | 1 2
3 | 1 2
2 | 1 2
32 | 3²
5 | 2(3)
5 | (2)(3)
5 | (2)3
5 | 3\sqrt{4}
5 | {2}{3}
5 | 2{3}
5 | 2[3]
5 | 2|3|
2.5 | (2)0.5
5 | 5 abcd
5 | 5 \text{ million}
5 | 5 \text{ thousand dollars}
5 | 5 dozen
5 | 5 \text{ or more}
5 | 5 \text{ or six}
5 | 5 \text{ is wrong}
B | (B) \text{ ist falsch}
B | (B) \text{ no es correcta}
B | (B) \text{ oder C}
5 | 5 \text{ squared}
5 | 5 \text{ thirds}
5 | 5 \text{ (or 6)}
5 | 5\text{k}
5 | 5\mathrm{i}
5 | 5m
5hs | 5
5 | 5 xy
5 | 5 xyz
5 | 5\pi
5 | 5!
5 | 5?
5 | \pm 5
5 | 5, 5
5 | 5; 6
5 | >5
5 | x \ge 5
5 | x != 5
5 | \approx 5
5 | \text{not} = 5
5 | 4=5
5 | 5=4
5 | x=4=5
5 | 4 \text{ or } \boxed{5}
5 | [5,5]
5 | 5_{6}
5 | 5 \% 3
5 | \cancel{5}
5 | \phantom{5} 6
5\text{ cm}^2 | 5\text{ cm}^3
\$5 | 5 \text{ cents}
\$5 | €5
5\% | 5^\circ
20^\circ C | 20^\circ F
12 | 3 \times 5 = 12
x=5 | y=5
x=5 | 2x=10
y=2x | y=2x+1
y=2x | 0=0
x+y=1 | 1
x+y=1 | x-y=1
x^2+1=0 | x^2+2=0
x=1,y=2 | x=2,y=1
x=1,y=2 | 2,1
3R^2 | 3r^2
x+1 | X+1
(1,2) | (2,1)
(1,2) | \{1,2\}
(1,2) | [1,2]
(1,2,3) | 3,2,1
1,2 | 1
1,1,2 | 1,2,2
x>3 | x \ge 3
x>3 | y>3
x>3 | x<3
x<1 \text{ or } x>2 | x<1 \text{ and } x>2
\begin{pmatrix}1&2\end{pmatrix} | \begin{pmatrix}1\\2\end{pmatrix}
\begin{pmatrix}1&2\\3&4\end{pmatrix} | \begin{vmatrix}1&2\\3&4\end{vmatrix}
4:30 | 2:15
\frac{1}{23}\text{ or so} | \frac{12}{3}\text{ or so}
4:30 \text{ p.m.} | 4:30 \text{ a.m.}
\text{listen} | \text{silent}
no | on
\text{east} | \text{east or west}
\text{(C)} | \text{(B), (C)}
\infty | -\infty
\infty | \frac{1}{0}
\frac{0}{0} | \frac{0}{0}
??? | ???
1/0 | 1/0
\frac{x}{0} | \frac{x}{0}
\frac{d}{dx}x^2 | 0
\frac{d^2y}{dx^2}=x | \frac{d^2y}{dx^2}=2x
dy/dx | y/x
\frac{\partial u}{\partial x} | 0
\int x\,dx | \frac{x^2}{2}
\sum_{k=1}^{3} k | 6
\vec{a} | a
\overline{z} | z
\hat{x}+1 | x+1
f(2x) | 2f(x)
A^{\top} | A
\Gamma(3) | 2
5!! | 120!
E | e
F(2x) | 2F(x)
\phi(12) | 12\phi
\infty | \infty+1
1 | 0^0
7 | \text{eight}=7
5 | 5\text{ M}
5 | 5 \text{ grand}
9 | 9 (abc)
64 | 2^3^2
1.5.2 | 0.3
2+2) | 4
x_1 | x_2
\$5, \$6 | 5
1 | 2{1\over2}
2 | 1\mathbf{2}
7\sqrt[3]{2} | ∛27
23 | 2³
64 | 2^(3)^(2)
f^{4}(x) | f^(4)(x)
R | ℝ
Z | \mathbb{Z}
L | \mathcal{L}
\pi | \varpi
\omega | \Omega
3 | \pi=3
1 | ①
v_{\max}=3 | v_{\min}=3
A \cap B | A∪B
x \le 3 | x ⩾ 3
στροφη | τροφησ
12 | 1\thinspace 2
"""


def misgraded(verifier, cases, extraction, expected=True):
    verdicts = verifier.grade(cases, extraction)
    wanted = Verdict.CORRECT if expected else Verdict.WRONG
    return [(*case, verdict) for case, verdict in zip(cases, verdicts, strict=True) if verdict is not wanted]


@pytest.mark.parametrize(("table", "expected"), [(RIGHT, True), (WRONG, False)], ids=["right", "wrong"])
def test_boxed_answers(verifier, table, expected):
    pairs = [line.split(" | ") for line in table.strip().splitlines()]
    assert misgraded(verifier, [(gold, f"So \\boxed{{{answer}}}.") for gold, answer in pairs], "boxed", expected) == []


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        ("pages 10-4", "4", "-4"),
        ("it is -$5.", "-5", "5"),
        ("x = 3/4", "0.75", "4"),
        (r"\frac{3}{4} of it", "0.75", "4"),
        ("3 1/2 cups", "3.5", "0.5"),
        ("so 2^3", "8", "3"),
        ("12 cm^2", "12", "2"),
        ("so 3^(4)", "81", "4"),
        ("so 2⁵", "32", "2"),
        ("7 is ⅔", "2/3", "7"),
        (r"it is \sqrt{49}", "7", "49"),
        (r"\frac{3.5}{7}", "0.5", "7"),
        ("is \u20117", "-7", "7"),
        (r"so 7\pi", r"7\pi", "7"),
        ("5 is x_7", "5", "7"),
        ("1e3", "1000", "3"),
        (r"4.5 \times 10^{4}", "45000", "4"),
        ("at 4:30", "4:30", "30"),
        ("1,2345", "2345", "1234"),
        ("3, 4, 500", "500", "4500"),
        ("well...5", "5", "0.5"),
        (r"36\,000", "36000", "0"),
    ],
)
def test_the_last_number(verifier, completion, right, wrong):
    assert verifier.grade([(right, completion), (wrong, completion)], "last_number") == ["correct", "wrong"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["verifier", "verifier_2", "verifier_3", "verifier_4", "verifier_5"])
def test_the_model_labelled_hard_cases(name):
    cases = read_rows(Path(__file__).parents[1] / "cases" / f"{name}.jsonl")
    with Verifier(seconds=3) as verifier:
        verdicts = [verifier.grade([(case["answer"], case["completion"])], case["extract"])[0] for case in cases]
    assert [
        str(case)[:300]
        for case, verdict in zip(cases, verdicts, strict=True)
        if (verdict == "correct") != case["correct"]
    ] == []


@pytest.mark.parametrize(("release", "extraction"), [("release_3", "last_number"), ("release_4", "boxed")])
def test_stored_runs_of_tiny_and_puzzle_keep_their_verdicts(verifier, release, extraction):
    """So their results and references stay comparable with new ones."""
    stored = {}
    with tarfile.open(Path(__file__).parents[1] / "stored" / release / "package.tar.gz") as package:
        for file in package:
            if re.search(r"/(rollouts|evals)/.*jsonl", file.name):
                for row in map(json.loads, package.extractfile(file)):
                    texts, verdicts = (
                        row.get("completions") or [row["completion"]],
                        row.get("verdicts") or [row["verdict"]],
                    )
                    stored |= {
                        (row["answer"], text): verdict
                        for text, verdict in zip(texts, verdicts, strict=True)
                        if verdict != "cut_off"
                    }
    assert len(stored) > 1000
    assert verifier.grade(list(stored), extraction) == list(stored.values())


@given(st.fractions(), st.sampled_from([0, 1, Fraction(1, 10**7), Fraction(1, 10**40)]), st.integers(1, 9))
def test_rationals_match_exactly_when_equal(verifier, gold, difference, factor):
    answer = gold + difference
    boxed = rf"\boxed{{\frac{{{answer.numerator * factor}}}{{{answer.denominator * factor}}}}}"
    assert verifier.grade([(str(gold), boxed)], "boxed") == ["wrong" if difference else "correct"]


@given(
    st.lists(st.integers(-99, 99), min_size=2, max_size=4, unique=True),
    st.sampled_from([", ", " or ", r" \text{ or } ", r"\text{ and }", "; ", " = ", " ", r"\quad ", " < ", r" \cup "]),
)
def test_no_list_or_hedge_matches_one_of_its_members(verifier, members, separator):
    members = [abs(member) + 100 * place for place, member in enumerate(members, 10)]
    completion = rf"\boxed{{{separator.join(map(str, members))}}}"
    assert misgraded(verifier, [(str(member), completion) for member in members], "boxed", expected=False) == []


@pytest.mark.shared_data
def test_all_gsm8k_labels(verifier, shared_data):
    cases = {True: [], False: []}
    for row in read_rows(shared_data / "gsm8k_example_model_solutions.jsonl"):
        for model in ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification"):
            gold = row["ground_truth"].rpartition("A:")[2].strip()
            cases[row[model]["is_correct"]].append((gold, row[model]["solution"]))
    assert len(cases[True]) + len(cases[False]) == 5276
    for label, labelled in cases.items():
        assert misgraded(verifier, labelled, "last_number", label) == []


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("name", "answer", "solution", "extraction", "count"),
    [
        ("math500_test", "answer", "solution", "boxed", 500),
        ("openmathinstruct2_sample", "expected_answer", "generated_solution", "boxed", 100),
        ("gsm8k_test", "answer", "answer", "last_number", 1319),
    ],
)
def test_reference_solutions_match_their_answers(verifier, shared_data, name, answer, solution, extraction, count):
    cases = [(final_answer(row[answer]), row[solution]) for row in read_rows(shared_data / f"{name}.jsonl")]
    assert len(cases) == count
    assert [(gold, verdict) for gold, _, verdict in misgraded(verifier, cases, extraction)] == []


@pytest.mark.shared_data
def test_no_math500_answer_matches_its_neighbours(verifier, shared_data):
    answers = list(dict.fromkeys(row["answer"] for row in read_rows(shared_data / "math500_test.jsonl")))
    cases = [(gold, rf"\boxed{{{other}}}") for gold, other in pairwise(answers)]
    assert misgraded(verifier, cases, "boxed", expected=False) == []


def one_change_away(gold):
    """Each way to change one digit, sign or variable, or to add a prime. Commands and words stay as they are."""
    for token in re.finditer(r"\\(?:text|mbox|begin|end)\{[^}]*\}|\\[A-Za-z]+|[A-Za-z]{2,}|(.)", gold):
        character = token[1] or ""
        changes = (
            [str((int(character) + 1) % 10)] if character.isdigit() else {"+": ["-"], "-": ["+"]}.get(character, [])
        )
        if character.isalpha():
            changes += ["w" if character != "w" else "v", character + "'"]
        yield from (gold[: token.start()] + change + gold[token.end() :] for change in changes)
    yield f"-{gold}"


@pytest.mark.shared_data
def test_one_change_to_a_public_gold_changes_the_verdict_unless_the_value_stays(verifier, shared_data):
    golds = {row["answer"] for row in read_rows(shared_data / "math500_test.jsonl")}
    golds |= {row["expected_answer"] for row in read_rows(shared_data / "openmathinstruct2_sample.jsonl")}
    cases = [(gold, rf"\boxed{{{changed}}}") for gold in sorted(golds) for changed in one_change_away(gold)]
    assert len(cases) > 1500
    assert misgraded(verifier, cases, "boxed", expected=False) == [("0", r"\boxed{-0}", "correct")]


@pytest.mark.shared_data
def test_every_public_gold_is_kept_and_matches_itself_without_algebra(shared_data):
    golds = [row["answer"] for row in read_rows(shared_data / "math500_test.jsonl")]
    golds += [row["expected_answer"] for row in read_rows(shared_data / "openmathinstruct2_sample.jsonl")]
    assert [gold for gold in golds if gold_fault(gold, "boxed")] == []


@pytest.mark.parametrize(
    ("gold", "extraction", "fault"),
    [
        ("Adding the numbers gives six", "boxed", "sentence"),
        (r"\text{The limit does not exist at all}", "boxed", "sentence"),
        ("proof", "boxed", "sentence"),
        (r"\frac{1}{0}", "boxed", "itself"),
        (r"x+1", "last_number", "itself"),
        ("x = 5", "last_number", None),
        (r"60 \text{ miles per hour}", "boxed", None),
        (r"\text{no real solutions}", "boxed", None),
        ("ax+by+ay+xy+az+ab", "boxed", None),
    ],
)
def test_golds_that_no_model_could_match_are_dropped(gold, extraction, fault):
    found = gold_fault(gold, extraction)
    assert fault in found if fault else found is None
