# SPDX-License-Identifier: Apache-2.0
"""Documentation of the options that both modules take."""


class ModuleDocFragment:
    DOCUMENTATION = r"""
options:
  executable:
    description: The C(migctl) program, by name or path.
    type: str
    default: migctl
  direct:
    description: Do the work without the daemon, as in an image build.
    type: bool
    default: false
  simulate:
    description: Use simulated GPUs such as C(8xA100-80GB), and leave the real host alone.
    type: str
requirements:
  - migd on the managed host
"""
