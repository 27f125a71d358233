"""`--push_to_hub`: the checks before a run, and the upload after it."""

import logging
from pathlib import Path

from hf_sfod.errors import InputError
from hf_sfod.hub.upload import check_login, check_model_destination, push_model
from hf_sfod.run_record import RunRecord
from hf_sfod.training.options import TrainingOptions

logger = logging.getLogger(__name__)


def check_repository(output_dir: Path, options: TrainingOptions, run_id: str | None, source_model: str | None) -> str:
    """Return the full id of the destination repository, or raise `InputError` if the upload would be refused."""
    repo_id = check_login(options.hub_model_id or output_dir.resolve().name, private=options.hub_private_repo)
    check_model_destination(repo_id, run_id=run_id, source_model=source_model, overwrite=options.hub_overwrite)
    return repo_id


def upload_result(output_dir: Path, options: TrainingOptions, record: RunRecord, repo_id: str) -> str | None:
    """Upload the saved model and return its URL. An unhealthy model is not uploaded by default: that returns None."""
    try:
        return push_model(
            output_dir,
            repo_id,
            options.hub_private_repo,
            overwrite=options.hub_overwrite,
            allow_unhealthy=options.hub_allow_unhealthy,
        )
    except InputError as error:
        is_unhealthy = record.verdict is not None and record.verdict.status == "unhealthy"
        if options.hub_allow_unhealthy or not is_unhealthy:
            raise
        logger.warning("%s", error)  # the message contains the command that uploads the model
        return None
