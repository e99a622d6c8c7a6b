"""The audit's findings in plain sentences, for the report and the terminal."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxpriv._stats.limits import images_are_hidden, images_leak, limit_at, people_link

Figures = Mapping[str, Any]

_FURTHER_ATTACKS = {
    "from_several_rows": "Several templates of one person",
    "with_noise_averaged": "The templates of many near copies of one input",
}


def as_options(text: str) -> str:
    """A message about `max_leak` or `defence='both'`, with the commands' options in their place."""

    def option(found: re.Match) -> str:
        flag = "--" + {"targets": "target"}.get(found[1], found[1]).replace("_", "-")
        if found[2] in (None, "True"):
            return flag
        values = re.findall(r"'(.*?)': ([\d.]+)", found[2]) if found[2][0] == "{" else ()
        return " ".join(f"{flag} {n}={v}" for n, v in values) or f"{flag} " + found[2].strip("'")

    return re.sub(r"`([a-z_]+)(?:=([^`]+))?`", option, text)


def percent(share: float) -> str:
    return f"{share:.1%}"


def span(interval: list[float]) -> str:
    return f"{100 * interval[0]:.1f} to {percent(interval[1])}"


def combination(targets: Mapping[str, str]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in targets.items()) or "all rows"


def contents(bits: int, constant_share: float = 0) -> str:
    """What a code's words hold."""
    if constant_share:
        labels = f"the predicted labels, with the commonest in their place for {constant_share:.0%}"
        return "nothing: it is a constant" if constant_share == 1 else f"{labels} of the rows"
    detail = f"{bits} bit{'s' * (bits > 1)} of detail"
    return f"the predicted labels and {detail}" if bits else "only the predicted labels"


def headline(figures: Figures) -> tuple[str, str]:
    """How grave the result is, as a verdict, and the sentences that say it."""
    caveats = list(_caveats(figures))
    if figures["passed"]:
        verdict, sentences = "no leak found", [_passed(figures)]
        if figures["in_step"] is None:
            sentences.append("That takes the rows to be in their labels' order, unchecked.")
        if further := _beyond_attributes(figures):
            caveats.append(f"No limit covers what else they give away: {_listed(further, 'and')}.")
    elif figures["obstacles"]:
        verdict, sentences = "too little data", ["Not passed: no run on this data could."]
    else:
        verdict, findings = _findings(figures)
        sentences = [findings]
        if figures["passed"] is False:  # Nothing reassuring may stand beside that.
            verdict, sentences = "leak", ["Not passed.", *sentences * (verdict == "leak")]
    if caveats and verdict == "no leak found":
        verdict = "too little data"
    return verdict, " ".join(sentences + caveats)


def _passed(figures: Figures) -> str:
    def shown(name: str, found: Figures) -> str:
        how = "measured" if found["bound"] is None else "certified"
        most = percent(found["bound"] or found["interval"][1])
        return f"{name} is {how} to be at most {most} (limit {percent(found['limit'])})"

    each = [shown(name, found) for name, found in figures["private"].items()]
    beyond = "beyond the targets, " * bool(figures["target"])
    return f"Passed: {beyond}one template's leak of {_listed(each, 'and of')}."


def _caveats(figures: Figures) -> Iterator[str]:
    """What a low leak would be mistaken to rule out."""
    code = figures["code"] or {"private": {}, "constant_share": 0, "codes_tested": 1}
    erasure = figures["erasure"] or {}
    if code["constant_share"] == 1:
        yield "The code is a constant, so its templates are useless: no other was safe."
    for name, found in figures["private"].items():
        limit = found["limit"] or limit_at(found["chance"])
        if figures["target"] and found["targets_alone"] > limit:
            yield f"The targets themselves give {name} away at {percent(found['targets_alone'])}."
        if (of_five := code["private"].get(name, {}).get("leak_of_five") or 0) > limit:
            yield f"Five templates of one person give {name} away at {percent(of_five)}."
        probed = erasure.get("private", {}).get(name, {})
        for key, attack in _FURTHER_ATTACKS.items():
            if probed.get(key) and probed[key]["interval"][0] > limit:
                yield f"{attack} give {name} away at {percent(probed[key]['leak'])}."
    if erasure.get("constant_share") == 1:
        yield "The labels are a constant: no others were safe."
    if (times := max(code["codes_tested"], erasure.get("times_tested", 1))) > 1:
        yield (
            f"The test people were used again: they have met {times} "
            f"{'strengths' if erasure else 'codes'}, so the 95% confidence is overstated."
        )


def _beyond_attributes(figures: Figures) -> list[str]:
    images = ["part of the images"] * images_leak(figures)
    return images + ["which rows belong to one person"] * people_link(figures)


def _findings(figures: Figures) -> tuple[str, str]:
    """The gravest verdict of the attacks, and all of them in one sentence."""

    def named(verdict: str) -> list[str]:
        return [name for name, found in figures["private"].items() if found["verdict"] == verdict]

    leaked, unclear, clean = named("leak"), named("too little data"), named("no leak found")
    if not figures["private"] and not images_leak(figures):
        (clean if images_are_hidden(figures) else unclear).append("the images")
    given_away = leaked + _beyond_attributes(figures)
    given_away += [
        f"{name}, through the column {title!r}"
        for title, leaks in figures["name_columns"].items()
        for name, found in leaks.items()
        if found["verdict"] == "leak"
    ]
    void = []
    if figures["in_step"] is False:
        void, unclear, clean = unclear + clean, [], []
    clauses = [
        opening + _listed(names, joiner)
        for opening, names, joiner in (
            ("these features give away ", given_away, "and"),
            ("the rows may not be in their labels' order, so nothing is known of ", void, "or"),
            ("the data is not enough to tell whether the features leak ", unclear, "or"),
            ("newly trained attackers found no leak of ", clean, "or"),
        )
        if names and not (names is clean and figures["passed"] is False)
    ]
    sentence = "; ".join(clauses)
    verdict = "leak" if given_away else "too little data" if unclear or void else "no leak found"
    return verdict, f"{sentence[:1].upper()}{sentence[1:]}."


def _listed(names: list[str], joiner: str) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {joiner} {names[-1]}"
