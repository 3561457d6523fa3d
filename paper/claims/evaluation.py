"""Apply a claim's rule, and weaken its verdict if our runs are fewer or shorter than its own."""

from dataclasses import dataclass

from ..results import EventNotObservedError, MissingResultError, Outcome, Results
from .catalog import CLAIMS, Claim
from .verdicts import Finding, Verdict, weaken_verdict


@dataclass
class Evaluation:
    claim: Claim
    finding: Finding
    evidence: list[Outcome]  # the runs that the rule looked up


def has_less_evidence(results: Results, claim: Claim, evidence: list[Outcome]) -> bool:
    def is_too_short(outcome: Outcome) -> bool:
        if outcome.has_diverged or (claim.ends_at_grok and outcome.has_grokked):
            return False
        return outcome.horizon < results.scale_steps(claim.horizon)

    if len(evidence) < claim.run_count:
        return True
    return not claim.ends_at_event and any(map(is_too_short, evidence))


def evaluate_claim(results: Results, claim: Claim) -> Evaluation:
    results.evidence.clear()
    try:
        finding = claim.rule(results)
    except EventNotObservedError as error:
        finding = Finding(Verdict.UNRESOLVED, {"Not observed": str(error)})
    except MissingResultError:
        return Evaluation(claim, Finding(Verdict.NOT_RUN, {}), [])
    evidence = results.get_evidence_outcomes()
    if claim.control_label:
        results.evidence.pop(results.names[claim.control_label], None)
    if has_less_evidence(results, claim, results.get_evidence_outcomes()):
        finding.verdict = weaken_verdict(finding.verdict)
    return Evaluation(claim, finding, evidence)


def evaluate_claims(results: Results) -> list[Evaluation]:
    return [evaluate_claim(results, claim) for claim in CLAIMS]
