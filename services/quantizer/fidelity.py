"""Judges what `verify` has measured, and says what would keep more of the model."""

from modelyard.errors import PermanentError
from modelyard.schemas.artifact import Manifest
from modelyard.schemas.calibration import CALIBRATED_SCHEMES
from modelyard.settings import Settings

_POOR_KL = 0.1


def check_fidelity(manifest: Manifest, settings: Settings) -> None:
    if finding := _shortfall(manifest, settings):
        offer = "--calibrate, which keeps the size, or with " * _could_be_calibrated(manifest)
        raise PermanentError(
            "fidelity_too_low",
            f"As {manifest.scheme} the model changes too much: {finding}. "
            f"Resubmit with {offer}a scheme that keeps more bits.",
        )


def should_be_calibrated(manifest: Manifest, settings: Settings) -> bool:
    is_poor = (manifest.fidelity.kl or 0) > _POOR_KL or _shortfall(manifest, settings) is not None
    return is_poor and _could_be_calibrated(manifest)


def _could_be_calibrated(manifest: Manifest) -> bool:
    return manifest.scheme in CALIBRATED_SCHEMES and manifest.calibration is None


def _shortfall(manifest: Manifest, settings: Settings) -> str | None:
    kl, most = manifest.fidelity.kl, settings.max_kl
    agreement, least = manifest.fidelity.top1_agreement, settings.min_top1_agreement
    if kl is not None and most is not None and kl > most:
        return f"its KL from the original is {kl:.3g}, and the limit is {most:g}"
    if agreement is not None and least is not None and agreement < least:
        return f"it picks the original's token {agreement:.1%} of the time, under {least:.1%}"
    return None
