"""Maps that know nothing of what the model learned. A method has to beat them."""

from torch import Tensor

from xts_torch.attribution.job import Job
from xts_torch.attribution.methods import method
from xts_torch.streams import Stream


@method(reference=True)
def random(job: Job) -> Tensor:
    """Uniform noise that ignores the model: the reference for chance."""
    noise = Stream.for_rows(job.ids, job.seed).fork("random").uniform(job.x[0].numel())
    return noise.reshape(job.x.shape)
