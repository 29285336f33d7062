"""Internal. The fingerprints of a run's steps, by which a resume checks itself and two runs are compared."""

from jaxloop.trace._check import ResumeCheck as ResumeCheck
from jaxloop.trace._file import Trace as Trace
from jaxloop.trace._file import TraceFile as TraceFile
from jaxloop.trace._fingerprints import Fingerprints as Fingerprints
from jaxloop.trace._fingerprints import checksums_of_weights as checksums_of_weights
from jaxloop.trace._fingerprints import digest as digest
from jaxloop.trace._setup import Setup as Setup

__all__: list[str] = []
