from keras_optim.cli import main

raise SystemExit(main())
