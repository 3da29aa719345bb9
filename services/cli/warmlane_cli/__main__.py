from warmlane_cli.main import main

main()
