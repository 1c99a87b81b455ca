from sb3_sca.cli import main

main()
