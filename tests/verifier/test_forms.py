"""Forms that are no plain algebra: choices, values given twice, bases, ordinals, times, e, quantifiers and sets."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.miniature import read_rows
from tests.verifier.test_contract import misgraded

# By kind: reference answer | right answers | wrong answers. All are model-labelled.
CASES = {
    "choices": r"""
14 | (C) 14 ;; \textbf{(C) }14 ;; \text{(C) 14 cm} ;; C. 14 ;; \text{C: }\ 14 ;; (\text{C})\ 7+7 | (C) 15 ;; C
14 | 14 \text{ (C)} ;; (c) 14 ;; (C) 14th | (C) 14 \text{ or } (D) 15 ;; (C) 14, 15 ;; (C)+14 ;; (C)^{14} ;; (X) 14
(C) 0 | 0 ;; C ;; \text{(C)} ;; C) 0 ;; 0\ (C) | (E) 0 ;; E ;; 0\ (E) ;; (C) 1 ;; 1 ;; (c) 0 ;; \text{E. } 0
\textbf{(B)}\ \frac12 | (B) 0.5 ;; \frac{2}{4} | (A) 0.5 ;; (B) 2 ;; (A), (B) ;; (B) 0.5, (C) 0.5
B | (B) -3 ;; (B) (1,2) ;; \text{(B) none of these} ;; 7 (B) ;; (B) 20^\circ C | (A) -3 ;; (B) C ;; (B)(C) ;; (B)^2
B | \text{(B) two} | (B) \text{ or } (C) ;; (B) 5 \text{ or } C ;; (B) \text{ is wrong} ;; (B)=5 ;; \sin(B) ;; (B)+1
\text{east} | \textbf{(A)}\ \text{East} ;; \text{(A) east} | \text{(A) west}
5 \text{ cm} | (A) 5 | (A) 5 \text{ km}
(C) 0 | \text{C: } 0 | [E] 0 ;; (J) 0 ;; \textbf{E}\ 0
e | (B) e | (B) 2e
(B) e | e ;; B | b
\text{A.P.} | A.P. | P ;; A
B | (B) 20 | (B)\text{ or }20 ;; (B)or20 ;; \text{(B) or c}
AC | (B) AC | (B) AD
(a, b) | (B) (a, b) | (B) (b, a)
B | (B) \sqrt2 | (B) CD ;; B) 5, C) 6
2A | 2(A) ;; (A)2 | 2
b+c | c+b | (a)(b+c)
B+C | C+B | (A)(B+C)
5 (A) | 5 | A
C: x^2+y^2=1 | C:x^2+y^2=1 | C
(A) 0, (B) 1 | (B) 1, (A) 0 | (C) 0, (B) 1 ;; A ;; 0
""",
    "or": r"""
\frac{1}{2} \text{ OR } 0.5 | \frac24 ;; 0.5 \text{ or } 1/2 | 2 ;; 0.5 \text{ or } 2
\sqrt{8} | 2\sqrt2 \text{ or } \sqrt8 ;; x=\sqrt8, \text{ or } x=2\sqrt2 | \sqrt8 \text{ or } 2.83 ;; \sqrt8 \text{ or }
5 \text{ OR } 8 | 8, 5 ;; 8 \text{ or } 5 | 5 ;; 8 ;; 5 \text{ or } 5
x=1 \text{ or } y=1 | y=1 \text{ or } x=1 | 1 ;; x=1
5 | 5 \text{ or } 5.0 | 5 \text{ cm} \text{ or } 5 \text{ km} ;; 5 \text{ and } 5 ;; \pm 5 \text{ or } 5
""",
    "bases": r"""
3041_{(5)} | 3041_{5} ;; (3041)_5 ;; 3041_{\text{five}} ;; 3041 \text{ (base 5)} ;; 3041₅ | 3041 ;; 396 ;; 3042_5
3041_5 | 3041 \text{ in base } 5 ;; \text{3041 base 5} ;; 3041_{\text{base } 5} | 3041_{(6)} ;; 3041_{\text{six}}
87 | 87_{10} ;; 87_{\text{ten}} ;; (87)_{10} ;; x=87_{10} | 87_{9} ;; 87_{100} ;; 87_{11} ;; 87 \text{ base } 16
1A_{16} | 1A_{(16)} ;; 1A_{\text{sixteen}} | 1A_{6} ;; 1B_{16}
2A | A+A | 2A_{10}
C^3 | C^{3} | C^3_{10}
11_2, 12_3 | 12_{(3)}, 11_{(2)} | 11_3, 12_2
""",
    "ordinals": r"""
14^{\text{th}} | 14 ;; 14th ;; 14^{th} ;; 14\text{th} ;; 14^\mathrm{th} \text{ term} | 15th ;; 14^2 ;; 14^{st}
21 | 21st ;; 21^{\text{st}} | 21^{th} ;; 21st \text{ power} ;; 21st \text{ or } 22nd
2, 3 | 2nd \text{ and } 3rd | 2nd
a+2 | 2+a | a+2nd
\frac14 | 1/4 | 4th
""",
    "times": r"""
3:20(PM) | 3:20 p.m. ;; 3{:}20\,\text{pm} ;; 15:20 | 3:20(AM) ;; 3:21 PM ;; 3 PM
3:20(PM) | 3:20 ;; 03:20 \text{ (P.M.)} | 03:20
3:00 \text{ PM} | 3 \text{ p.m.} ;; 15:00 ;; 3:00:00 PM | 3 AM ;; 3:00:01 PM ;; 16:00 ;; 15
12:05 \text{ AM} | 00:05 | 12:05 \text{ PM}
15:20 | 3:20 PM | 3:20 ;; 3:20 AM ;; 3:4
""",
    "e": r"""
2e+1 | 1+2e ;; 20 | 2e ;; 1+2x
4(e-1) | 4\mathrm{e}-4 ;; y=4e-4 | 0.0004 ;; 4e-04 ;; 4e+4
e-3 | -3+e | 1e-3
(e, 0.002) | (e, 2e-3) | (e, 2e-2)
(0, e) | 0<a<e ;; e>a>0 | 0<a\le e
e<x<e^2 | (e, e^2) | (e, e^3)
(0,1) | 0<e<1 | 0<e<2
(-\infty,1)\cup(e,\infty) | x<1 \text{ or } x>e | x<1 \text{ or } x \ge e
""",
    "quantifiers": r"""
f(x)=5x | f(x)=5x \text{ for all } x ;; f(x)=5x, \forall x \in \mathbb{R} ;; f(x)=5x\ (\forall x) | f(x)=4x \forall x
f(x)=5x | f(x)=5x \text{ for all real numbers } x | f(x)=5x \forall x>0 ;; f(x)=5x \text{ for some } x
f(x)=5x | f(x)=5x \text{ for every x} | f(x)=5x \forall x \text{ or } f(x)=0 ;; f(x)=5x \text{ for all } x \ne 1
f(n)=n \quad \forall n \in \mathbb{Z} | f(n)=n ;; n ;; f(n)=n \forall n | f(n)=n \forall n \in \mathbb{N}
f(n)=n \quad \forall n \in \mathbb{Z} | f(n)=n \text{ for all integers } n | f(n)=n \text{ for all integers } n>0
f(x)=2x \forall x \ne 0 | f(x)=x+x \text{ for all } x \neq 0 | f(x)=2x ;; f(x)=2x \forall x \ne 1
f(x,y)=x+y \quad \forall x, y \in \mathbb{R}^{+} | f(x,y)=y+x | f(x,y)=x-y
""",
    "sets": r"""
(-\infty,1)\cup(1,\infty) | \mathbb{R}\setminus\{1\} ;; \mathbb{R}-\{1\} ;; x \in \mathbb{R}\backslash\{1\} | \mathbb{R}
\mathbb{R}\setminus\{-1,1\} | (-\infty,-1)\cup(-1,1)\cup(1,\infty) ;; ℝ∖\{\pm1\} | \mathbb{R}\setminus\{1\}
[0,1)\cup(2,3] | [0,3]\setminus[1,2] | [0,3]\setminus(1,2) ;; [0,3]-[1,2] ;; [3,0]\setminus[1,2]
(0,\sqrt2)\cup(\sqrt2,\pi) | (0,\pi)\setminus\{\frac{2}{\sqrt2}\} | (0,\pi)\setminus\{1.414\} ;; (0,\pi)\setminus\{a\}
(0,1)\cup(1,2)\cup(3,4) | ((0,2)\cup(3,4))\setminus\{1\} | (0,2)\cup(3,4)\setminus\{1\}
\{1,3\} | \{1,2,3\}\setminus\{2\} | \{1,2,3\}\setminus\{3\}
(1,\infty) | [1,\infty)\setminus\{1\} | [1,\infty]\setminus\{1\} ;; \mathbb{Z}\setminus\{1\}
""",
    "words": r"""
14 | 14 \text{ apples} ;; 14 boxes ;; 14 \text{ red marbles left} ;; 14\text{ sq. ft.} | 14 \text{ max} ;; 14 upwards
14 | 14 \text{ metros} ;; 14 Jahre ;; 14\text{ км} ;; 14명 | 14 Millionen ;; 14 \text{ ou plus} ;; 14\text{ тысяч}
14 | 14 \text{ (cm)} ;; 14（个） ;; 14\text{名学生} ;; 14平方米 | 14\text{万元} ;; 14\text{米以上}
14 | 14\text{千克} ;; 14\text{米/秒} ;; x=14\text{ 天} | 14\text{千} ;; 14\text{个半} ;; 14\text{(万)} ;; 14\text{ 이상}
14 | 14 days | 14 \text{ 或更多} ;; 14多个 ;; 14\text{平方}
14 | 14 \text{ squares} ;; 14 \text{ mm} | 14 \text{ square} ;; 14 \text{ MM} ;; 14 \text{ Mio.} ;; 14 quarters
14 | (C) 14\text{米} ;; 14th \text{ day} | (C) 14\text{万} ;; 14cm ca ;; 14\text{ cm} ca ;; 14 \text{ cm}^2 \text{ ca}
14 | \text{Area}=14 | \text{mindestens}=14 ;; \text{14 o menos} ;; 14 (environ) ;; 7+7 \text{ mila}
14 \text{ km} | 14公里 ;; 14 \text{ kilómetros} | 14米 ;; 14个
14 \text{ Milliarden} | 14 Milliarden | 14 ;; 14 \text{ Millionen}
2, 3 | 3\text{米}, 2\text{米} ;; 2或3 | 2 \text{ mila}, 3 ;; 2 mila or 3 ;; 2, 3\text{亿}
(2, 3) | (2 cm, 3 cm) | (2 \text{ Mio}, 3) ;; (2, 3 mila)
B | (B) 5\text{米} | (B) \text{不对}
""",
    "selections": r"""
(2)(3) | (3)(2) ;; ②③ ;; (2), (3) ;; ②和③ | 6 ;; (1)(6) ;; (2)(3)(1) ;; 23
\textcircled{1}\textcircled{3} | ①、③ ;; （1）（3） | ① ;; 13 ;; ①或③ ;; ①②③
3 | (3) | (1)(3) ;; ③
BD | B, D ;; \text{B and D} ;; (B)(D) ;; B、D | B \text{ or } D ;; D ;; B, C, D ;; DB
A, C | AC ;; C, A | ABC
C. x=2 | C ;; (C) x=2 | D ;; C. x=3
E. coli | E. coli | E
""",
    "approximations": r"""
2\sqrt3 | \sqrt{12}\approx3.46 ;; x=2\sqrt3 ≈ 3.464 \text{ cm} | 2\sqrt3\approx 5.2 ;; \approx 3.46 ;; 3.46
2\sqrt3 | 2\sqrt3 \text{ m} \approx 3.5 \text{ m} | 2\sqrt3 \approx 3.46 \text{ million} ;; 2\sqrt3 \approx 3.46+1
\frac72 | \frac72 \approx 3.5 | \frac72 \approx 4
\frac13 \approx 0.33 | \frac26 ;; \frac13 \approx 0.333 | 0.33 ;; x \approx 0.33
""",
    "angles": r"""
90-\frac{a}{2} | \frac{180^\circ-a}{2} ;; 90°-0.5a | 90^\circ-a ;; \frac{\pi-a}{2}
\frac{360}{n} | \frac{360^\circ}{n} | \frac{180^\circ}{n}
\sin(30+x) | \sin(x+30) | \sin(30^\circ+x)
""",
    "conditions": r"""
[1,4) | \{x : 1\le x<4\} ;; \{y \in \mathbb{R} \mid 4>y\ge1\} | \{x \in \mathbb{Z} \mid 1\le x<4\}
\{n \mid n=1 \text{ or } n=2\} | \{n|n=1 or n=2\} | \{n \mid n=1 \text{ and } n=2\}
(1,\infty) | \{x \mid x>1\} | \{x \mid y>1\}
\{x \mid x<0 \text{ or } x>2\} | (-\infty,0)\cup(2,\infty) ;; x>2 或 x<0 | (0,2) ;; \{x \mid x<0 \text{ and } x>2\}
\mathbb{R}\setminus\{-1,1\} | x \ne \pm1 ;; \{x \mid x \neq 1, -1\} | x \ne 1 ;; x=\pm1
x \ne 2 | x \not= 1+1 | y \ne 2 ;; 2
""",
    "synonyms": r"""
\bar z+\hat{a} | \overline{z}+\widehat{a} | z+\hat{a}
1,2,\dots,n | 1, 2, ..., n ;; \{1,2,…,n\} ;; 1,2,⋯,n | 1,n,\dots,2 ;; 1,2,n
1,2,3,\ldots | 1,2,3,... | \ldots,1,2,3
2\ell_1 | l_1+l_1 | 2l_2
f(x)=0 | f(x) ≡ 0 | f(x) \equiv 0 \pmod 2 ;; f(x) \not\equiv 0
Any even n>2 | \text{any even } n>2 | \text{any odd } n>2 ;; \text{any even } N>2
""",
}
LABELS = [r"\textbf{{({})}}\ {}", r"\text{{({}) }} {}", "({}) {}", r"\mathrm{{{})}}\ {}"]


def boxed(answer):
    return rf"So \boxed{{{answer}}}."


def table(kind):
    """Return a kind's right cases and its wrong ones."""
    rows = [line.split(" | ") for line in CASES[kind].strip().splitlines()]
    return [[(row[0], boxed(answer)) for row in rows for answer in row[column].split(" ;; ")] for column in (1, 2)]


@pytest.mark.parametrize("kind", CASES)
def test_each_kind(verifier, kind):
    right, wrong = table(kind)
    assert misgraded(verifier, right, "boxed") + misgraded(verifier, wrong, "boxed", expected=False) == []


@pytest.mark.parametrize(
    ("gold", "answer", "then", "now"),
    [
        ("(C) 0", "(E) 0", "correct", "wrong"),
        ("14", "(C) 14", "wrong", "correct"),
        (r"\frac12 \text{ or } 0.5", "0.5", "wrong", "correct"),
        ("87_{10}", "87", "wrong", "correct"),
        ("14^{th}", "14", "wrong", "correct"),
        ("3:20 PM", "15:20", "wrong", "correct"),
        ("4(e-1)", "4e-4", "wrong", "correct"),
        (r"y=x \forall x", "y=x", "wrong", "correct"),
        ("(1,2]", r"[1,2]\setminus\{1\}", "wrong", "correct"),
    ],
)
def test_contract_3_keeps_its_verdicts(verifier, gold, answer, then, now):
    assert [verifier.grade([(gold, boxed(answer))], "boxed", contract)[0] for contract in (3, 4)] == [then, now]


@pytest.mark.parametrize(
    ("gold", "answer", "then"),
    [
        ("14", r"14\text{百万}", "correct"),
        ("2,3", r"2 \text{ Mio}, 3", "correct"),
        ("(1)(4)", "4", "correct"),
        ("36", "36个", "wrong"),
        ("ACD", "A, C, D", "wrong"),
        (r"3\pi", r"3\pi \approx 9.42", "wrong"),
        (r"(2,\infty)", r"\{x \mid x>2\}", "wrong"),
        (r"k \ne 7", r"k \not= 7", "wrong"),
    ],
)
def test_contract_4_keeps_its_verdicts(verifier, gold, answer, then):
    verdicts = [verifier.grade([(gold, boxed(answer))], "boxed", contract)[0] for contract in (4, 5)]
    assert verdicts == [then, "wrong" if then == "correct" else "correct"]


@given(
    st.text("bdgklmnrstaeiouäéñмлнтыс万亿以上下約만", min_size=1, max_size=8),
    st.sampled_from([r"14\text{{ {}}}", "14 {}", "14{}", r"14\text{{ cm {}}}", "14 kg {}", r"x=14 \text{{({})}}"]),
)
def test_no_unknown_word_is_dropped(verifier, letters, form):
    word = f"{letters}qz"  # no list has it
    assert misgraded(verifier, [("14", boxed(form.format(word)))], "boxed", expected=False) == []


options = st.tuples(st.sampled_from("ABE"), st.sampled_from(["0", "1", "-3", r"2\pi"]))


@given(options, options, st.sampled_from(["letter", "value", "both"]), st.sampled_from(LABELS), st.sampled_from(LABELS))
def test_a_choice_is_right_if_every_stated_part_agrees(verifier, reference, chosen, stated, gold_label, label):
    gold, is_right = {
        "letter": (reference[0], chosen[0] == reference[0]),
        "value": (reference[1], chosen[1] == reference[1]),
        "both": (gold_label.format(*reference), chosen == reference),
    }[stated]
    assert misgraded(verifier, [(gold, boxed(label.format(*chosen)))], "boxed", is_right) == []


@given(st.integers(0, 23), st.integers(0, 59), st.sampled_from([0, 1, 12]))
def test_a_time_equals_itself_on_the_24_hour_clock(verifier, hour, minute, hours_off):
    def with_half(hour):
        return f"{hour % 12 or 12}:{minute:02} ({'AM' if hour % 24 < 12 else 'PM'})"

    gold = with_half(hour) if 10 <= hour <= 12 else f"{hour:02}:{minute:02}"  # 10:30 may be in either half
    assert misgraded(verifier, [(gold, boxed(with_half(hour + hours_off)))], "boxed", hours_off == 0) == []


@pytest.mark.slow
@given(st.sets(st.integers(1, 5), min_size=1), st.sets(st.integers(1, 5), min_size=1))
def test_an_interval_without_points_is_the_union_of_its_pieces(verifier, gaps, removed):
    gold = r" \cup ".join(f"({low},{high})" for low, high in pairwise([0, *sorted(gaps), 6]))
    answer = rf"(0,6) \setminus \{{{','.join(map(str, removed))}\}}"
    assert misgraded(verifier, [(gold, boxed(answer))], "boxed", gaps == removed) == []


@pytest.mark.shared_data
def test_a_letter_before_a_public_gold_keeps_its_verdicts(verifier, shared_data):
    golds = sorted({row["answer"] for row in read_rows(shared_data / "math500_test.jsonl")})
    golds = [gold for gold in golds if not gold.startswith(r"\text{(")]  # these are letters themselves
    label = LABELS[0].format
    right = [(gold, boxed(label("D", gold))) for gold in golds]
    wrong = [(label("C", gold), boxed(label("D", gold))) for gold in golds]
    wrong += [(gold, boxed(label("D", other))) for gold, other in zip(golds, golds[150:], strict=False)]
    assert misgraded(verifier, right, "boxed") + misgraded(verifier, wrong, "boxed", expected=False) == []
