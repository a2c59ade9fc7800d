from slm_cli.cli.app import main

main()
