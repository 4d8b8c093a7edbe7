"""Every `loss_type` of the DPO trainer. A new loss is a formula and a row here."""

from prefpad.objectives import dpo, reference_free
from prefpad.objectives.dpo import PairLoss, Paper

_CPO_TITLE = "Contrastive Preference Optimization: Pushing the Boundaries of LLM Performance in Machine Translation"

LOSSES = {
    "sigmoid": PairLoss(dpo.sigmoid, in_trl=True),
    "hinge": PairLoss(dpo.hinge, in_trl=True),
    "ipo": PairLoss(dpo.ipo, in_trl=True),
    "exo_pair": PairLoss(dpo.exo_pair, in_trl=True),
    "nca_pair": PairLoss(dpo.nca_pair, in_trl=True),
    "robust": PairLoss(dpo.robust, in_trl=True),
    "bco_pair": PairLoss(dpo.bco_pair, in_trl=True),
    "sppo_hard": PairLoss(dpo.sppo_hard, in_trl=True),
    "aot": PairLoss(dpo.aot, in_trl=True, sorts=True),
    "aot_unpaired": PairLoss(dpo.aot_unpaired, in_trl=True, sorts=True),
    "apo_zero": PairLoss(dpo.apo_zero, in_trl=True),
    "apo_down": PairLoss(dpo.apo_down, in_trl=True),
    "discopop": PairLoss(dpo.discopop, in_trl=True),
    "sft": PairLoss(dpo.sft, in_trl=True, has_nll=lambda settings: True),
    "sigmoid_norm": PairLoss(dpo.sigmoid_norm, in_trl=True),
    "udpo": PairLoss(dpo.udpo, in_trl=True),
    "simpo": PairLoss(
        reference_free.simpo,
        reward="mean_logps",
        has_nll=lambda settings: bool(settings.cpo_alpha),
        paper=Paper(
            "SimPO",
            "SimPO: Simple Preference Optimization with a Reference-Free Reward",
            "2405.14734",
            settings=("simpo_gamma", "cpo_alpha", "label_smoothing"),
        ),
    ),
    "cpo": PairLoss(
        reference_free.cpo,
        reward="logps",
        has_nll=lambda settings: settings.cpo_alpha != 0,
        paper=Paper("CPO", _CPO_TITLE, "2401.08417", settings=("cpo_alpha", "label_smoothing")),
    ),
    "orpo": PairLoss(
        reference_free.orpo,
        reward="mean_logps",
        has_nll=lambda settings: True,
        scores_prompt=True,
        paper=Paper("ORPO", "ORPO: Monolithic Preference Optimization without Reference Model", "2403.07691"),
    ),
}
