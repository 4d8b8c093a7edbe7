"""The reference of a full or merged run. It is a model of its own, which the run's record names and describes."""

from pathlib import Path

from prefpad.encode.saved import BaseWeights, ReferenceModel, RunSettings
from prefpad.errors import PrefPadError
from prefpad.models.identity import base_weights, mismatch
from prefpad.models.loading import adapter_config, load_config, saved_with
from prefpad.models.placement import Placement
from prefpad.models.runs import LoadedRun, complain

IN_MEMORY = "a model in memory"  # the name of a reference that was not loaded from anywhere
_ADVICE = "Give the reference of training as --reference."


def recorded_reference(name: str, run: RunSettings, *, trust_remote_code: bool = False) -> ReferenceModel | None:
    """None if the run `name` has no reference, or if that is the model less its adapter. A lost one is an error."""
    if run.method is None:
        trained = run.encoding is not None or saved_with("DPOConfig", name) or saved_with("KTOConfig", name)
        if trained and adapter_config(name) is None:
            raise PrefPadError(
                f"{name} is from a trainer that did not record its method. {_ADVICE} For a method that has none, give "
                "--method: cpo ranks replies by their log-probs."
            )
        return None
    if run.method.reference is None:
        return None
    if run.method.settings.get("sync_ref_model"):
        raise PrefPadError(
            f"The reference of {name} moved in training, through `sync_ref_model`, and was not saved. Choose one with "
            "--reference, such as the model that training started from."
        )
    wanted = run.method.reference
    if not wanted:
        return None
    if wanted == IN_MEMORY:
        raise PrefPadError(f"The reference of {name} was {IN_MEMORY}, which has no name. {_ADVICE}")
    found = run.reference or ReferenceModel(run.base if run.base and run.base.name == wanted else BaseWeights(wanted))
    if found.weights.fingerprint and not Path(wanted).is_dir():
        raise PrefPadError(f"The reference of {name} was the folder {wanted}, which is not there. {_ADVICE}")
    try:
        load_config(wanted, revision=found.weights.commit, trust_remote_code=trust_remote_code)
    except PrefPadError as error:
        raise PrefPadError(f"{name} needs its reference. {error} {_ADVICE}") from error
    return found


def check_reference(loaded: LoadedRun, recorded: ReferenceModel, placement: Placement) -> None:
    """Its probes decide whether it is still the same model. A record without any has only its files to go by."""
    weights = recorded.weights
    if recorded.probes is not None:
        changed = mismatch(loaded.model, RunSettings(probes=recorded.probes), loaded.device, reward=False) is not None
    else:
        changed = weights.fingerprint not in (None, base_weights(weights.name, None).fingerprint)
    if changed:
        complain(
            placement,
            f"{weights.name} is not the reference of training: its files were replaced, or training had changed it in "
            f"memory. {_ADVICE}",
        )
