"""The options that are tested in pairs, the pairs that are refused, and cases that cover the rest.

A case is a dict with one value for each option of `CHOICES`.
"""

import itertools
import random

WIDE = ("wide spark", "wide npz", "crosses")
NPZ = ("npz", "wide npz")
# The first value of each option is the plainest, and the quickest to test.
CHOICES = {
    "features": ["columns", "spark", "npz", *WIDE],
    "errors": ["auto", "classical", "hc0", "hc1", "hc2", "hc3", "hac"],
    "solver": ["analytic", "sgd"],
    "loss": ["mse", "huber", "quantile"],
    "penalty": [None, "ridge", "ridge auto", "lasso"],
    "formula": [None, "products", "functions"],
    "absorb": [None, "town", "town^side"],
    "split": ["random", "ordered", "group", "time"],
    "folds": [0, 3],
    "weights": [None, "w", "1 / c"],
    "clusters": [None, "shop", "shop,week"],
    "target": ["y", "y,z", "grade"],  # The column `grade` holds classes.
    "ranks": [1, 3],
    "streaming": [False, True],
    "resume": [False, True],
    "given": [None, "test", "val"],
    "time": [False, True],
    "instruments": [False, True],
    "urls": [False, True],
    "overwrite": [False, True],
}
PLAIN = {name: values[0] for name, values in CHOICES.items()}


def refusals(words, **values):
    """Return each pair of these two options' values, with the `words` that its refusal must have.

    A word may name an option in braces, which stands for its value.
    """
    pairs = [dict(zip(values, pair, strict=True)) for pair in itertools.product(*values.values())]
    return [(pair, [word.format(**pair) for word in words]) for pair in pairs]


def others(option):
    """Return every value of an option but its plainest."""
    return CHOICES[option][1:]


ROBUST = others("loss")
RIDGE = ["ridge", "ridge auto"]
# The options alone rule these pairs out, so they are refused before the data is read.
NOT_BUILT = [
    *refusals(["{loss}", "ridge"], loss=ROBUST, penalty=RIDGE),
    *refusals(["{loss}", "lasso"], loss=ROBUST, penalty=["lasso"]),
    *refusals(["{loss}", "{errors}"], loss=ROBUST, errors=["classical", "hc2", "hc3"]),
    *refusals(["absorb", "{loss}"], absorb=others("absorb"), loss=ROBUST),
    *refusals(["absorb", "folds"], absorb=others("absorb"), folds=[3]),
    *refusals(["absorb", "{errors}"], absorb=others("absorb"), errors=["hc2", "hc3"]),
    *refusals(["instruments", "{loss}"], instruments=[True], loss=ROBUST),
    *refusals(["instruments", "ridge"], instruments=[True], penalty=RIDGE),
    *refusals(["instruments", "lasso"], instruments=[True], penalty=["lasso"]),
    *refusals(["instruments", "folds"], instruments=[True], folds=[3]),
    *refusals(["instruments", "{errors}"], instruments=[True], errors=["hc0", "hc2", "hc3"]),
    *refusals(["instruments", "ridge"], instruments=[True], features=["wide spark", "crosses"]),
    *refusals(["hac", "--data.time"], errors=["hac"], time=[False]),
    *refusals(["{given}_path", ".npz"], features=NPZ, given=others("given")),
]
# Only the data shows that a fit is wide or has classes, so these are refused once that is known.
NOT_FOR_THIS_DATA = [
    *refusals(["5,000", "ridge"], features=WIDE, penalty=[None, "lasso"]),
    *refusals(["5,000", "ridge"], features=WIDE, loss=ROBUST),
    *refusals(["5,000", "folds"], features=WIDE, folds=[3]),
    *refusals(["5,000", "{errors}"], features=["wide spark", "crosses"], errors=others("errors")),
    *refusals(["5,000", "{errors}"], features=["wide npz"], errors=others("errors")[:-1]),
    *refusals(
        ["5,000", "cluster"], features=["wide spark", "crosses"], clusters=others("clusters")
    ),
    *refusals(["5,000", "absorb"], features=["wide spark", "crosses"], absorb=others("absorb")),
    *refusals(["formula", "'s'"], features=["wide spark"], formula=others("formula")),
    *refusals(["classes", "{loss}"], target=["grade"], loss=ROBUST),
    *refusals(["classes", "instruments"], target=["grade"], instruments=[True]),
    # A .npz file holds only the features, so it lacks the columns that these options name.
    *refusals(["formula"], features=NPZ, formula=others("formula")),
    *refusals(["formula"], features=NPZ, instruments=[True]),
    *refusals(["town"], features=NPZ, absorb=others("absorb")),
    *refusals(["split_by"], features=NPZ, split=["group", "time"]),
    *refusals(["sample_weight"], features=NPZ, weights=others("weights")),
    *refusals(["shop"], features=NPZ, clusters=others("clusters")),
    *refusals(["--data.time"], features=NPZ, time=[True]),
    *refusals(["--data.time"], features=NPZ, errors=["hac"]),
]


def pairs_of(case):
    """Return every pair of a case's (option, value) choices."""
    return set(map(frozenset, itertools.combinations(case.items(), 2)))


REFUSED = {frozenset(pair.items()) for pair, _ in NOT_BUILT + NOT_FOR_THIS_DATA}


def plainest_case(pair):
    """Return the case that has this pair, and otherwise only what one of its values needs."""
    needs = {}
    if pair.get("features") in WIDE and "loss" not in pair:
        needs["penalty"] = "ridge"
    if pair.get("errors") == "hac":
        needs["time"] = True
    return PLAIN | needs | pair


def covering_cases():
    """Return a few cases that together contain every pair of choices that is not refused.

    This is the greedy method of AETG. Each case is the best of several attempts, and each attempt
    starts from a pair that no case has yet.
    """
    draw = random.Random(33)  # This seed needs few fits on three ranks, which are slow.
    choices = [(name, value) for name, values in CHOICES.items() for value in values]
    left = [
        frozenset([first, second])
        for first, second in itertools.combinations(choices, 2)
        if first[0] != second[0] and frozenset([first, second]) not in REFUSED
    ]
    cases = []
    while left:
        wanted = set(left)
        attempts = filter(
            None, (_complete(dict(draw.choice(left)), wanted, draw) for _ in range(20))
        )
        cases.append(max(attempts, key=lambda case: len(pairs_of(case) & wanted)))
        covered = pairs_of(cases[-1])
        left = [pair for pair in left if pair not in covered]
    return cases


def _complete(case, wanted, draw):
    """Give each other option in turn the value that makes the most `wanted` pairs.

    Options with more values come first. The result is None if some option has no value that goes
    with the earlier ones.
    """
    shuffled = draw.sample(list(CHOICES), len(CHOICES))
    for name in sorted(shuffled, key=lambda name: len(CHOICES[name]), reverse=True):
        if name in case:
            continue
        gains = {}
        for value in CHOICES[name]:
            pairs = {frozenset([(name, value), choice]) for choice in case.items()}
            if not pairs & REFUSED:
                gains[value] = len(pairs & wanted)
        if not gains:
            return None
        case[name] = max(gains, key=gains.get)
    return {name: case[name] for name in CHOICES}
