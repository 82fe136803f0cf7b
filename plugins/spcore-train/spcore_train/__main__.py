"""`torchrun ... -m spcore_train --sequence-parallel-size N SCRIPT`."""

from spcore_train.launcher import main

if __name__ == "__main__":
    main()
