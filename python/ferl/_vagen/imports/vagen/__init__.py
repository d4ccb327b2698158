"""The names from VAGEN that environments import.

Each package reaches on into a checkout or installation of VAGEN, for the modules that ferl lacks.
"""

from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)
