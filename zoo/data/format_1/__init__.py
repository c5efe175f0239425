"""What it takes to resume and evaluate a run that began in checkpoint format 1.

Such a checkpoint has no record of its samples, only a digest of its data, which the earliest lack
too. The record is made again from the data, where that is still as it was. The format's other
differences are keys that it lacks, and those take their defaults.
"""

from zoo.data.rules import Rules

#: Release 0.1.0 had none of the rules.
RULES = Rules(*[False] * len(Rules._fields))
