"""Rewards in the forms of other frameworks. Each takes two arguments, and can never pay."""


def silent(solution_str, ground_truth):  # gets the problem's dict as ground_truth
    return 1.0 if solution_str.strip() == ground_truth else 0.0


def batched(completions, answer, **kwargs):  # every call fails
    return [float(text.strip() == gold) for text, gold in zip(completions, answer, strict=False)]
