from oarlock._engine import main

main()
