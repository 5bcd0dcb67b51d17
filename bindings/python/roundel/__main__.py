from roundel_launcher.cli import main

raise SystemExit(main())
